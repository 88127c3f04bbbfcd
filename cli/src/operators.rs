//! `invite --operator`, `operators`, `login` and `clusters`.

use std::io::{self, BufRead, IsTerminal, Read};
use std::time::Duration;

use clap::Subcommand;
use moorline::{Login, Logins, OperatorInfo, OperatorRole, Plane, Result};
use zeroize::Zeroizing;

use crate::cluster::ClusterFlags;
use crate::output::{Output, date, io_error, note, or_dash, table};
use crate::progress::Progress;

/// Far more than any token has.
const TOKEN_BYTES: u64 = 64 << 10;

#[derive(Debug, clap::Args)]
pub struct InviteOperator {
    /// Invite someone to operate the cluster from elsewhere, instead of a host
    #[arg(long, requires = "role", conflicts_with_all = ["tier", "uses", "controller"])]
    operator: bool,
    /// What the operator may do
    #[arg(long, value_name = "read|deploy|admin", requires = "operator")]
    role: Option<OperatorRole>,
    /// Limit the role deploy to the workloads, jobs, secrets, volumes and targets whose names begin so
    #[arg(long, requires = "operator")]
    prefix: Option<String>,
}

#[derive(Debug, Subcommand)]
pub enum OperatorsVerb {
    /// List the remote operators
    Ls,
    /// End an operator's access or token, and its open streams
    Revoke {
        /// The operator, as `moorline operators ls` shows it
        name: String,
    },
    /// Show the operator that these commands run as
    Whoami,
}

#[derive(Debug, Subcommand)]
pub enum ClustersVerb {
    /// List the clusters that this directory has logged in to
    Ls,
    /// Choose the one that commands go to without --cluster
    Use {
        /// The cluster, as `moorline clusters ls` shows it
        name: String,
    },
    /// Delete this directory's key for one
    #[command(alias = "remove")]
    Rm {
        /// The cluster, as `moorline clusters ls` shows it
        name: String,
    },
}

impl InviteOperator {
    pub fn is_asked(&self) -> bool {
        self.operator
    }

    pub async fn run(
        self,
        name: Option<String>,
        life: Option<Duration>,
        plane: &Plane,
        out: Output,
    ) -> Result<()> {
        let mut invite = plane.invite_operator(self.role.expect("--operator requires it"));
        invite = name.into_iter().fold(invite, moorline::InviteOperator::name);
        invite = self.prefix.into_iter().fold(invite, moorline::InviteOperator::prefix);
        let invitation = life.into_iter().fold(invite, moorline::InviteOperator::expires_in).await?;
        out.show(&invitation, || invitation.token.clone());
        note(format_args!(
            "operator {}. Run `moorline login TOKEN` elsewhere, or put the token in MOORLINE_LOGIN",
            summary(&invitation.info)
        ));
        Ok(())
    }
}

pub async fn operators(verb: OperatorsVerb, plane: &Plane, out: Output) -> Result<()> {
    let one = match verb {
        OperatorsVerb::Ls => {
            let all = plane.operators().await?;
            let row = |one: &OperatorInfo| {
                [
                    one.name.clone(),
                    one.role.to_string(),
                    or_dash(one.prefix.as_ref()),
                    one.state.to_string(),
                    or_dash(one.expires_ms.map(date)),
                    one.invited_by.clone(),
                ]
            };
            out.show(&all, || {
                table(["NAME", "ROLE", "PREFIX", "STATE", "EXPIRES", "INVITED BY"], all.iter().map(row))
            });
            return Ok(());
        }
        OperatorsVerb::Revoke { name } => {
            let revoked = plane.revoke_operator(&name).await?;
            out.show(&revoked, || format!("{}: revoked", revoked.name));
            return Ok(());
        }
        OperatorsVerb::Whoami => plane.whoami().await?,
    };
    out.show(&one, || summary(&one));
    Ok(())
}

pub fn summary(info: &OperatorInfo) -> String {
    let prefix = info.prefix.as_ref().map(|prefix| format!(", for names that begin with `{prefix}`"));
    let until = info.expires_ms.map(|ms| format!(", until {}", date(ms)));
    format!(
        "{}, with the role {}{}{}",
        info.name,
        info.role,
        prefix.unwrap_or_default(),
        until.unwrap_or_default()
    )
}

pub async fn login(token: Option<String>, flags: &ClusterFlags, out: Output) -> Result<()> {
    let mut token = Zeroizing::new(token.filter(|token| token != "-").unwrap_or_default());
    if token.is_empty() {
        if io::stdin().is_terminal() {
            note("paste the token");
        }
        io::stdin().lock().take(TOKEN_BYTES).read_line(&mut token).map_err(io_error)?;
    }
    let logins = Logins::at(flags.dir()?);
    let name = flags.named().unwrap_or("default");
    let info = Progress::during("logging in", logins.login(name, &*token)).await?;
    out.show(&info, || format!("logged in to `{name}` as {}", summary(&info)));
    if logins.chosen()?.as_deref() != Some(name) {
        note(format_args!("commands go there only with --cluster {name}"));
    }
    Ok(())
}

pub fn clusters(verb: ClustersVerb, flags: &ClusterFlags, out: Output) -> Result<()> {
    let logins = Logins::at(flags.dir()?);
    match verb {
        ClustersVerb::Ls => {}
        ClustersVerb::Use { name } => logins.choose(&name)?,
        ClustersVerb::Rm { name } => logins.forget(&name)?,
    }
    let all = logins.list()?;
    let row = |one: &Login| {
        [one.name.clone(), if one.chosen { "yes" } else { "no" }.into(), one.controllers.join(",")]
    };
    out.show(&all, || table(["NAME", "CHOSEN", "CONTROLLERS"], all.iter().map(row)));
    Ok(())
}
