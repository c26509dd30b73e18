//! Bearer tokens by client-go's rules: a file beats an inline token, and space around it is dropped.
//!
//! kube prefers the inline token, and sends a file's last newline.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use http::HeaderValue;
use kube::config::AuthInfo;
use parking_lot::Mutex;
use secrecy::ExposeSecret;

/// The kubelet replaces a pod's token minutes before it expires.
const READ_EVERY: Duration = Duration::from_secs(50);

/// A token that is read again from time to time.
pub(super) struct TokenFile {
    path: String,
    /// The last good header, and when the file was last tried.
    last: Mutex<(HeaderValue, Instant)>,
}

impl TokenFile {
    /// Takes the file out of `user`, and leaves it with the token that is valid now, if any.
    pub fn take_from(user: &mut AuthInfo) -> Result<Option<Self>> {
        let inline = user.token.take().map(|token| token.expose_secret().trim().to_owned());
        let inline = inline.filter(|token| !token.is_empty());
        let path = user.token_file.take();
        let token = match (path.as_deref().map(read), inline) {
            (Some(Ok(token)), _) | (_, Some(token)) => token,
            (Some(Err(error)), None) => return Err(error),
            (None, None) => return Ok(None),
        };
        let last = Mutex::new((bearer(&token)?, Instant::now()));
        user.token = Some(token.into());
        Ok(path.map(|path| Self { path, last }))
    }

    /// The `Authorization` header. While the file cannot be used, the last token stays.
    pub fn header(&self) -> HeaderValue {
        let (header, read_at) = &mut *self.last.lock();
        if read_at.elapsed() >= READ_EVERY {
            *read_at = Instant::now();
            if let Ok(fresh) = read(&self.path).and_then(|token| bearer(&token)) {
                *header = fresh;
            }
        }
        header.clone()
    }
}

fn read(path: &str) -> Result<String> {
    let text = fs::read_to_string(path).map_err(|error| anyhow!("cannot read {path}: {error}"))?;
    ensure!(!text.trim().is_empty(), "the token file {path} is empty");
    Ok(text.trim().to_owned())
}

fn bearer(token: &str) -> Result<HeaderValue> {
    let mut header = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| anyhow!("the token has a line break or a control character in it"))?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_token_is_reloaded_and_an_empty_file_is_ignored() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "first\n").unwrap();
        let path = file.path().display().to_string();
        let mut user = AuthInfo { token_file: Some(path), ..Default::default() };
        let token = TokenFile::take_from(&mut user).unwrap().unwrap();
        assert_eq!(token.header(), "Bearer first");
        for text in ["second\r\n", ""] {
            fs::write(&file, text).unwrap();
            token.last.lock().1 -= READ_EVERY;
            assert_eq!(token.header(), "Bearer second");
        }
    }
}
