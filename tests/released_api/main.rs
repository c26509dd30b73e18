//! Uses the public API of release 2d0119a, so that a change that breaks it fails to compile.
//!
//! There is one module for each crate. If one stops compiling, restore the API and leave the module
//! as it is. Functions are checked by coercing them to `fn` pointers, or else by typed calls in
//! functions that never run.

#![allow(dead_code, reason = "most of this is only compiled")]
#![allow(clippy::type_complexity, reason = "signatures are spelled out in full")]

/// The struct has exactly these fields, all public and of these types.
macro_rules! all_fields {
    ($name:path { $($field:ident: $type:ty),* $(,)? }) => {
        const _: fn($name) = |value| {
            let $name { $($field),* } = value;
            $(let _: $type = $field;)*
        };
    };
}

/// The enum has exactly these variants, with these fields.
macro_rules! all_variants {
    ($name:ty {
        $($variant:ident $(($($item:ty),*))? $({ $($field:ident: $type:ty),* })?),* $(,)?
    }) => {
        const _: () = {
            type Enum = $name;
            const _: fn(Enum) = |value| match value {
                $(Enum::$variant $(($(wildcard!($item)),*))? $({ $($field: _),* })? => {})*
            };
            $(
                $(const _: fn($($item),*) -> Enum = Enum::$variant;)?
                $(const _: fn($($type),*) -> Enum = |$($field),*| Enum::$variant { $($field),* };)?
            )*
        };
    };
}

/// A `_` pattern, for one field of a tuple variant.
macro_rules! wildcard {
    ($type:ty) => {
        _
    };
}

/// Each of the types meets the bounds.
macro_rules! implements {
    ($($type:ty),+: $($bounds:tt)+) => {
        const _: fn() = || {
            fn check<T: $($bounds)+>() {}
            $(check::<$type>();)+
        };
    };
}

mod apiserver;
mod binary;
mod controller;
mod crds;
mod csi;
mod deploy;

#[test]
fn the_released_constants_keep_their_values() {
    use std::time::Duration;

    use chandler_controller::config::Part;

    assert_eq!(chandler_crds::DEFAULT_GROUP, "live.chandler.dev");
    assert_eq!(chandler_crds::VERSION, "v1alpha1");
    assert_eq!(chandler_crds::CATEGORY, "chandler");
    assert_eq!(chandler_crds::DRIVER_LABEL, "csi.storage.k8s.io/drivername");
    assert_eq!(chandler_crds::journal::ABANDON_ANNOTATION, "chandler.dev/abandon");
    assert_eq!(chandler_crds::journal::FORMAT_VERSION, 1u32);
    assert_eq!(chandler_apiserver::DEFAULT_SHUTDOWN_DELAY, Duration::from_secs(1));
    assert_eq!(Part::ALL, [Part::Provisioner, Part::Attacher, Part::Resizer]);
}
