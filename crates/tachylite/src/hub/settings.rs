//! The `HF_*` variables, with the defaults that the Hub's Python client gives them.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

pub(super) struct Settings {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub withholds_token: bool,
    pub offline: bool,
    pub metadata_timeout: Duration,
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_env() -> Self {
        let home = path("HF_HOME").unwrap_or_else(|| {
            let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user_folder().join(".cache"));
            caches.join("huggingface")
        });
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let withholds_token = flag("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let token = match withholds_token {
            true => None,
            false => text("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok()),
        };
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self {
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token
                .map(|token| token.trim().to_owned())
                .filter(|token| !token.is_empty()),
            withholds_token,
            offline: flag("HF_HUB_OFFLINE"),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

fn text(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

fn flag(variable: &str) -> bool {
    text(variable).is_some_and(|flag| matches!(&*flag.to_lowercase(), "1" | "on" | "yes" | "true"))
}

/// A leading `~` is expanded, since the variable may have been set where no shell did that.
fn path(variable: &str) -> Option<PathBuf> {
    let value = env::var_os(variable).filter(|value| !value.is_empty())?;
    Some(match Path::new(&value).strip_prefix("~") {
        Ok(rest) => user_folder().join(rest),
        Err(_) => value.into(),
    })
}

fn user_folder() -> PathBuf {
    env::home_dir().unwrap_or_default()
}

fn timeout(variable: &str) -> Duration {
    // Thirty-two bits of seconds can be added to any instant without overflow.
    let seconds = text(variable).and_then(|value| value.parse::<u32>().ok());
    Duration::from_secs(seconds.unwrap_or(10).into())
}
