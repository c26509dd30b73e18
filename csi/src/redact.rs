//! Keeps the values of secrets out of `Debug` output and error texts.
//!
//! `build.rs` calls one of the two macros below for every request in `proto/csi.proto`.

use std::fmt;

/// Implemented by every CSI request.
pub trait SecretValues {
    /// The values of the request's secrets, if it has any. A driver may quote them in an error,
    /// so the caller removes them from its text.
    fn secret_values(&self) -> Vec<&str>;
}

/// Also implements a `Debug` that shows the secrets' keys and never their values.
macro_rules! request_with_secrets {
    ($request:ident { $($field:ident),* }) => {
        impl SecretValues for crate::$request {
            fn secret_values(&self) -> Vec<&str> {
                self.secrets.values().map(String::as_str).collect()
            }
        }

        impl fmt::Debug for crate::$request {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let Self { $($field,)* secrets } = self;
                f.debug_struct(stringify!($request))
                    $(.field(stringify!($field), $field))*
                    .field("secret_keys", &secrets.keys())
                    .finish()
            }
        }
    };
}

macro_rules! request_without_secrets {
    ($request:ident) => {
        impl SecretValues for crate::$request {
            fn secret_values(&self) -> Vec<&str> {
                Vec::new()
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/requests.rs"));

#[cfg(test)]
mod tests {
    use super::SecretValues;

    fn request() -> crate::DeleteVolumeRequest {
        crate::DeleteVolumeRequest {
            volume_id: "vol-1".into(),
            secrets: [("password".into(), "hunter2".into())].into(),
        }
    }

    #[test]
    fn debug_shows_a_secrets_key_but_not_its_value() {
        assert_eq!(
            format!("{:?}", request()),
            r#"DeleteVolumeRequest { volume_id: "vol-1", secret_keys: ["password"] }"#
        );
    }

    #[test]
    fn a_request_lists_the_values_of_its_secrets() {
        assert_eq!(request().secret_values(), ["hunter2"]);
        assert!(crate::GetCapacityRequest::default().secret_values().is_empty());
    }
}
