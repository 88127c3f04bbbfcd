//! The clusters that a directory has logged in to.
//!
//! ```text
//! logins/NAME            the operator's key and the controllers' addresses, written as a token
//! logins/.NAME.pending   the same, while it is not known whether the cluster has taken the key
//! logins/.chosen         the name that is meant when none is given
//! ```

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use moorline_kernel::api::{OperatorInfo, OperatorRequest};
use moorline_kernel::base::{Error, ErrorCode, Identity, Name, NodeId};
use moorline_kernel::model::OperatorToken;
use serde::Serialize;

use super::Plane;
use super::login_file::{read, read_text, write};
use crate::sys::disk::replace_file;
use crate::sys::{blocking, io_error, os, random, state_files};

const CHOSEN: &str = ".chosen";

/// The clusters that one directory operates from afar, each under a name and with a key of its own. No node runs there.
///
/// ```
/// # async fn example(token: String) -> moorline::Result<()> {
/// let logins = moorline::Logins::at("operator");
/// logins.login("prod", token).await?;
/// println!("{} hosts", logins.plane("prod").await?.nodes().await?.len());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Logins {
    dir: PathBuf,
}

/// One cluster that a directory has logged in to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Login {
    /// What the directory calls it.
    pub name: String,
    /// Whether it is the one that is meant when none is named.
    pub chosen: bool,
    /// The public half of the operator's key.
    pub key: NodeId,
    /// Where its controllers were last known to be.
    pub controllers: Vec<String>,
}

impl Logins {
    /// Those of this directory, which need not exist yet.
    pub fn at(dir: impl AsRef<Path>) -> Self {
        Self { dir: dir.as_ref().into() }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.dir.join("logins").join(file)
    }

    fn file_of(&self, name: &str) -> Result<PathBuf, Error> {
        Ok(self.path(&name.parse::<Name>()?))
    }

    fn find(&self, name: &str) -> Result<OperatorToken, Error> {
        let missing = || {
            ErrorCode::NotFound.with(format!(
                "{} has no login `{name}`; `moorline clusters ls` shows them",
                self.dir.display()
            ))
        };
        read(&self.file_of(name)?)?.ok_or_else(missing)
    }

    /// Makes a key, and has the cluster give it the [token](Plane::invite_operator)'s role. That spends the token. The first
    /// cluster becomes the [chosen](Self::chosen) one.
    ///
    /// Fails with `forbidden` if the token no longer works, and with `conflict` if the name is another cluster's, or a login's that still works. After any
    /// other failure, or if the future is dropped, it can be called again with the same token.
    pub async fn login(&self, name: &str, token: impl AsRef<str>) -> Result<OperatorInfo, Error> {
        let token: OperatorToken = token.as_ref().parse()?;
        // Its key would be lost.
        match async { self.plane(name).await?.whoami().await }.await {
            Ok(present) => {
                let message = format!(
                    "`{name}` is logged in as `{}`; name this login with --cluster, or run `moorline clusters rm {name}`",
                    present.name
                );
                return Err(ErrorCode::Conflict.with(message));
            }
            Err(error) if matches!(error.code(), ErrorCode::NotFound | ErrorCode::Forbidden) => {}
            Err(error) => {
                return Err(error
                    .code()
                    .with(format!("the login `{name}` is in the way, and cannot be checked: {error}")));
            }
        }
        let (file, pending) = (self.file_of(name)?, self.path(&format!(".{name}.pending")));
        let (files, invited) = ((file.clone(), pending.clone()), token.clone());
        let own = blocking(move || prepare(&files.0, &files.1, &invited)).await?;
        let swap = async {
            Plane::as_operator(token, None).await?.one_operator(OperatorRequest::Login(own.key().id())).await
        };
        let info = match swap.await {
            Ok(info) => info,
            Err(error) if error.code() == ErrorCode::NoQuorum => return Err(error),
            // The cluster may have taken the key, and its answer have been lost.
            Err(error) => {
                async { Plane::as_operator(own, None).await?.whoami().await }.await.map_err(|_| error)?
            }
        };
        let (logins, name) = (self.clone(), name.to_owned());
        blocking(move || {
            fs::rename(pending, &file).map_err(io_error(file.display()))?;
            if logins.list()?.len() == 1 && !logins.holds_a_node() { logins.choose(&name) } else { Ok(()) }
        })
        .await?;
        Ok(info)
    }

    /// A handle on one of the clusters. Fails as [`Plane::remote`] does, and with `not-found`.
    pub async fn plane(&self, name: &str) -> Result<Plane, Error> {
        let (logins, own) = (self.clone(), name.to_owned());
        Plane::as_operator(blocking(move || logins.find(&own)).await?, Some(self.file_of(name)?)).await
    }

    /// All of them, by name. This blocks.
    pub fn list(&self) -> Result<Vec<Login>, Error> {
        let folder = self.path("");
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries
                .and_then(Iterator::collect::<Result<Vec<_>, _>>)
                .map_err(io_error(folder.display()))?,
        };
        let mut names = Vec::from_iter(
            entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse::<Name>().ok()),
        );
        names.sort();
        let chosen = self.chosen()?;
        let login = |name: Name| {
            let token = self.find(&name)?;
            let controllers =
                token.controllers.iter().filter_map(|(_, addrs)| Some(addrs.first()?.to_string())).collect();
            Ok(Login {
                chosen: chosen.as_deref() == Some(&name),
                name: name.to_string(),
                key: token.key().id(),
                controllers,
            })
        };
        names.into_iter().map(login).collect()
    }

    /// The cluster that is meant when none is named. A directory that holds a node has none, and means that node. This blocks.
    pub fn chosen(&self) -> Result<Option<String>, Error> {
        if self.holds_a_node() {
            return Ok(None);
        }
        Ok(read_text(&self.path(CHOSEN))?.map(|name| name.trim().to_owned()))
    }

    /// Makes it the chosen one. Fails with `conflict` if the directory holds a node. This blocks.
    pub fn choose(&self, name: &str) -> Result<(), Error> {
        self.find(name)?;
        if self.holds_a_node() {
            let dir = self.dir.display();
            return Err(ErrorCode::Conflict
                .with(format!("{dir} holds a node, which its commands go to; give each --cluster {name}")));
        }
        replace_file(&self.path(CHOSEN), |draft| fs::write(draft, name))
    }

    /// Deletes the key. The cluster lists the operator until that is revoked. This blocks.
    pub fn forget(&self, name: &str) -> Result<(), Error> {
        let file = self.file_of(name)?;
        if !file.exists() {
            self.find(name)?;
        }
        if read_text(&self.path(CHOSEN))?.is_some_and(|chosen| chosen.trim() == name) {
            fs::remove_file(self.path(CHOSEN)).map_err(io_error(self.path(CHOSEN).display()))?;
        }
        fs::remove_file(&file).map_err(io_error(file.display()))
    }

    fn holds_a_node(&self) -> bool {
        self.dir.join(state_files::STORE).exists()
    }
}

/// Puts a key on the disk before the cluster is told of it, or takes the one of an earlier try.
fn prepare(file: &Path, pending: &Path, token: &OperatorToken) -> Result<OperatorToken, Error> {
    let is_same_cluster = |old: &OperatorToken| {
        old.controllers.iter().any(|(id, _)| token.controllers.iter().any(|(other, _)| id == other))
    };
    if read(file)?.is_some_and(|old| !is_same_cluster(&old)) {
        let name = file.file_name().unwrap_or_default().display();
        return Err(ErrorCode::Conflict
            .with(format!("`{name}` is another cluster here; name this one with --cluster")));
    }
    let key = match read(pending)? {
        Some(earlier) => earlier.key(),
        None => Identity::from_secret(&random()?),
    };
    let folder = file.parent().expect("it is in a folder");
    os::private_dir(folder).map_err(io_error(folder.display()))?;
    let own = OperatorToken::new(&key, token.controllers.clone());
    write(pending, &own).map(|()| own)
}
