//! `Debug` for the requests that carry secrets: it shows their keys and never their values.

use std::fmt;

/// The destructuring is exhaustive, so a field added to a request cannot be forgotten here.
macro_rules! debug_without_secrets {
    ($($request:ident { $($field:ident),* })*) => {$(
        impl fmt::Debug for crate::$request {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let Self { $($field,)* secrets } = self;
                f.debug_struct(stringify!($request))
                    $(.field(stringify!($field), $field))*
                    .field("secret_keys", &secrets.keys())
                    .finish()
            }
        }
    )*};
}

debug_without_secrets! {
    CreateVolumeRequest {
        name, capacity_range, volume_capabilities, parameters, volume_content_source,
        accessibility_requirements, mutable_parameters
    }
    DeleteVolumeRequest { volume_id }
    ControllerPublishVolumeRequest {
        volume_id, node_id, volume_capability, readonly, volume_context
    }
    ControllerUnpublishVolumeRequest { volume_id, node_id }
    ControllerExpandVolumeRequest { volume_id, capacity_range, volume_capability }
    ControllerModifyVolumeRequest { volume_id, mutable_parameters }
}

#[cfg(test)]
mod tests {
    #[test]
    fn debug_shows_a_secrets_key_but_not_its_value() {
        let request = crate::DeleteVolumeRequest {
            volume_id: "vol-1".into(),
            secrets: [("password".into(), "hunter2".into())].into(),
        };
        assert_eq!(
            format!("{request:?}"),
            r#"DeleteVolumeRequest { volume_id: "vol-1", secret_keys: ["password"] }"#
        );
    }
}
