use moorline_kernel::api::{PackageInfo, PackageRequest, Request, Revocations};
use moorline_kernel::base::{Error, NodeId};
use moorline_kernel::model::Revocation;

use super::{Plane, ask};
use crate::package::Package;

impl Plane {
    /// The packages that workloads and unfinished jobs name, by name.
    pub async fn packages(&self) -> Result<Vec<PackageInfo>, Error> {
        ask!(self, Request::Package(PackageRequest::List), Packages)
    }

    /// Revokes the package with this [id](PackageInfo::id), for good. Its instances are stopped, on a host that is
    /// cut off when that returns, and its jobs fail. Hosts delete their copies, and nothing that names it is accepted again.
    /// If a workload or a job that is still kept names it, its files are revoked under any other name too.
    pub async fn revoke_package(&self, id: &str) -> Result<(), Error> {
        self.order(Request::Package(PackageRequest::Revoke(Revocation::Package(id.parse()?)))).await
    }

    /// Does the same to this package, and to its files under any other name, whether or not the cluster has seen it.
    pub async fn revoke_package_file(&self, package: &Package) -> Result<(), Error> {
        let head = &package.reference.head;
        self.order(Request::Package(PackageRequest::RevokeFiles { package: head.id(), files: head.list }))
            .await
    }

    /// Does the same to every package that this key has signed, or will, whoever else has signed it.
    pub async fn revoke_signer(&self, signer: NodeId) -> Result<(), Error> {
        self.order(Request::Package(PackageRequest::Revoke(Revocation::Signer(signer)))).await
    }

    /// The packages and signers that have been revoked.
    pub async fn revocations(&self) -> Result<Revocations, Error> {
        ask!(self, Request::Package(PackageRequest::Revocations), Revocations)
    }
}
