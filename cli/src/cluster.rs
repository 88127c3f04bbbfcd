//! Which cluster a command goes to: a node on this machine, or one that is operated from afar.

use std::path::PathBuf;

use moorline::{Error, ErrorCode, Logins, Plane, Result};

#[derive(Debug, clap::Args)]
pub struct ClusterFlags {
    /// The state directory of a node, or of an operator's logins [default: ~/.local/state/moorline, or the platform's own]
    #[arg(long, global = true, env = "MOORLINE_DIR")]
    dir: Option<PathBuf>,
    /// One of the clusters that the directory has logged in to [default: the chosen one]
    #[arg(long, global = true, value_name = "NAME", env = "MOORLINE_CLUSTER")]
    cluster: Option<String>,
}

pub enum Route {
    /// The node in this directory.
    Node(PathBuf),
    Login(Logins, String),
    /// The token in `MOORLINE_LOGIN`.
    Token(String),
    /// The node that runs this process.
    Workload,
}

impl ClusterFlags {
    pub fn dir(&self) -> Result<PathBuf> {
        self.dir.clone().map_or_else(default_dir, Ok)
    }

    /// A pipeline may well set a variable to nothing.
    pub fn named(&self) -> Option<&str> {
        self.cluster.as_deref().filter(|name| !name.is_empty())
    }

    /// What is named outright comes first, then the variables, and then the default directory.
    pub fn route(&self) -> Result<Route> {
        if self.dir.is_none() && self.named().is_none() {
            if let Some(token) = std::env::var("MOORLINE_LOGIN").ok().filter(|token| !token.is_empty()) {
                return Ok(Route::Token(token));
            } else if std::env::var_os("MOORLINE_PLANE").is_some() {
                return Ok(Route::Workload);
            }
        }
        let dir = self.dir()?;
        let logins = Logins::at(&dir);
        let name = match self.named() {
            Some(name) => Some(name.to_owned()),
            None => logins.chosen()?,
        };
        Ok(name.map_or(Route::Node(dir), |name| Route::Login(logins, name)))
    }
}

impl Route {
    pub async fn connect(&self) -> Result<Plane> {
        match self {
            Self::Node(dir) => {
                Plane::attach(dir).await.map_err(|error| match Logins::at(dir).list().as_deref() {
                    Ok([login, ..]) if error.code() == ErrorCode::NotRunning => {
                        let hint = format!(
                            "for a login, give --cluster {0}, or run `moorline clusters use {0}`",
                            login.name
                        );
                        Error::new(error.code(), format!("{error}\n{hint}"))
                    }
                    _ => error,
                })
            }
            Self::Login(logins, name) => logins.plane(name).await,
            Self::Token(token) => Plane::remote(token).await,
            Self::Workload => Plane::from_env(),
        }
    }
}

fn default_dir() -> Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let under_home = if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/state" };
    let base = state.or_else(|| std::env::home_dir().map(|home| home.join(under_home)));
    base.map(|base| base.join("moorline"))
        .ok_or_else(|| Error::new(ErrorCode::Invalid, "there is no home directory; give --dir"))
}
