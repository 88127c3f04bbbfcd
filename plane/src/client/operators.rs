//! Inviting, listing and revoking remote operators, and being one.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::api::{OperatorInfo, OperatorRequest, Request};
use moorline_kernel::base::{Error, ErrorCode, Identity};
use moorline_kernel::model::{Contacts, OperatorRole, OperatorToken};
use serde::Serialize;

use super::dialer::Dialer;
use super::operator_link::OperatorLink;
use super::{Link, Plane, ask};

/// How often a remote operator asks where the controllers are.
const REFRESH: Duration = Duration::from_secs(30);

/// An operator who has not been invited yet. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct InviteOperator {
    plane: Plane,
    role: OperatorRole,
    name: Option<String>,
    prefix: Option<String>,
    life: Option<Duration>,
}

/// A new operator. This is the only time that its token can be had. `Debug` does not show that.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct OperatorInvitation {
    /// For [`Logins::login`](crate::Logins::login), or [`Plane::remote`].
    pub token: String,
    /// What the cluster keeps.
    #[serde(flatten)]
    pub info: OperatorInfo,
}

impl Plane {
    /// Operates a cluster from any machine that can dial one of its controllers, with no node and nothing on disk. The
    /// [token](Self::invite_operator) itself is the key, until it expires or someone [logs in](crate::Logins) with it.
    ///
    /// Fails with `no-quorum` if no controller is in reach, and with `forbidden` if the token no longer works.
    ///
    /// ```
    /// # async fn example(token: String) -> moorline::Result<()> {
    /// let plane = moorline::Plane::remote(token).await?;
    /// plane.restart("web").await?;
    /// # Ok(()) }
    /// ```
    pub async fn remote(token: impl AsRef<str>) -> Result<Self, Error> {
        Self::as_operator(token.as_ref().parse()?, None).await
    }

    /// `file` has the token, and is kept up with the controllers.
    pub(super) async fn as_operator(token: OperatorToken, file: Option<PathBuf>) -> Result<Self, Error> {
        let link = Arc::new(OperatorLink::start(token, file).await?);
        let over = |link| Self::over(Link::Distant(Dialer::Operator(link)));
        link.learn(over(link.clone()).stale().contacts().await?).await;
        let weak = Arc::downgrade(&link);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(REFRESH).await;
                let Some(link) = weak.upgrade() else { return };
                if let Ok(present) = over(link.clone()).contacts().await {
                    link.learn(present).await;
                }
            }
        });
        Ok(over(link))
    }

    async fn contacts(&self) -> Result<Contacts, Error> {
        ask!(self, Request::Operator(OperatorRequest::Contacts), Contacts)
    }

    /// Makes a token for one operator. It works for a day, and whoever logs in with it keeps access until that is revoked.
    /// Fails with `conflict` if no controller listens, or an operator has the name.
    pub fn invite_operator(&self, role: OperatorRole) -> InviteOperator {
        InviteOperator { plane: self.clone(), role, name: None, prefix: None, life: None }
    }

    /// The remote operators by name, with those whose access has ended.
    pub async fn operators(&self) -> Result<Vec<OperatorInfo>, Error> {
        ask!(self, Request::Operator(OperatorRequest::List), Operators)
    }

    /// Ends an operator's access, or its token. Its open streams end within a second.
    pub async fn revoke_operator(&self, name: &str) -> Result<OperatorInfo, Error> {
        self.one_operator(OperatorRequest::Revoke(name.parse()?)).await
    }

    /// The remote operator that this handle calls as. Fails with `not-found` for any other handle.
    pub async fn whoami(&self) -> Result<OperatorInfo, Error> {
        self.one_operator(OperatorRequest::Whoami).await
    }

    pub(super) async fn one_operator(&self, request: OperatorRequest) -> Result<OperatorInfo, Error> {
        let found = ask!(self, Request::Operator(request), Operators)?.pop();
        found.ok_or_else(|| ErrorCode::Incompatible.with("the node's answer was empty"))
    }
}

impl InviteOperator {
    /// What the audit log calls it; by default, its role and a part of its key.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Limits the role `deploy` to the workloads, jobs, schedules, secrets, volumes and targets whose names begin so.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// Has the token work for this long, up to ten years. The access of whoever logs in with it ends then too.
    pub fn expires_in(self, life: Duration) -> Self {
        Self { life: Some(life), ..self }
    }
}

impl IntoFuture for InviteOperator {
    type Output = Result<OperatorInvitation, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { plane, role, name, prefix, life } = self;
        Box::pin(async move {
            let key = Identity::from_secret(&crate::sys::random()?);
            let name = name.as_deref().map(str::parse).transpose()?;
            let prefix = prefix.as_deref().map(str::parse).transpose()?;
            let controllers = plane.contacts().await?;
            if controllers.iter().all(|(_, addrs)| addrs.is_empty()) {
                return Err(ErrorCode::Conflict.with(
                    "no controller has an address that an operator could dial; start one with --listen",
                ));
            }
            let info = plane
                .one_operator(OperatorRequest::Invite { key: key.id(), name, role, prefix, life })
                .await?;
            Ok(OperatorInvitation { token: OperatorToken::new(&key, controllers).to_text(), info })
        })
    }
}

impl fmt::Debug for OperatorInvitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OperatorInvitation").field("info", &self.info).finish_non_exhaustive()
    }
}
