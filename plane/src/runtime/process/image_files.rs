//! What a host reads for a container with the `images` feature. Without that, no host says that it runs any.

#[cfg(all(feature = "images", target_os = "linux"))]
pub(super) use self::built_in::*;
#[cfg(not(all(feature = "images", target_os = "linux")))]
pub(super) use self::left_out::*;
use super::keeper::launch_spec::{Bind, Hook};

/// What a container needs for its GPUs.
#[derive(Default)]
pub(super) struct Devices {
    /// As `NAME=VALUE`.
    pub env: Vec<String>,
    pub binds: Vec<Bind>,
    pub hooks: Vec<Hook>,
    pub groups: Vec<u32>,
}

#[cfg(all(feature = "images", target_os = "linux"))]
mod built_in {
    use std::io;
    use std::path::PathBuf;

    use moorline_image::stack::Stack;
    use moorline_image::{cdi, users};

    use super::Devices;
    use crate::runtime::process::keeper::launch_spec::{Account, Bind, BindKind, Hook};

    /// Names other directories for CDI files, as `PATH` would.
    const CDI: &str = "MOORLINE_CDI";

    /// With its home.
    pub fn account(layers: &[PathBuf], named: &str) -> io::Result<(Account, String)> {
        let stack = Stack(layers.to_vec());
        let list = |path| stack.read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let users::User { uid, gid, groups, home } =
            users::find(named, &list("/etc/passwd")?, &list("/etc/group")?)?;
        Ok((Account { name: named.into(), uid, gid, groups, shell: String::new(), listed: true }, home))
    }

    pub fn devices(gpus: &[String]) -> io::Result<Devices> {
        let dirs = std::env::var_os(CDI).unwrap_or_else(|| "/etc/cdi:/run/cdi".into());
        let edits = cdi::edits(&Vec::from_iter(std::env::split_paths(&dirs)), gpus)?;
        let nodes = edits.device_nodes.into_iter().map(|node| Bind {
            source: node.host_path.as_ref().unwrap_or(&node.path).into(),
            target: node.path.into(),
            kind: BindKind::Device,
        });
        let mounts = edits.mounts.into_iter().map(|mount| Bind {
            kind: if mount.options.iter().any(|option| option == "ro") {
                BindKind::ReadOnly
            } else {
                BindKind::Writable
            },
            source: mount.host_path.into(),
            target: mount.container_path.into(),
        });
        let hook = |cdi::Hook { hook_name, path, args, env }| match hook_name.as_str() {
            "createContainer" => Ok(Hook { path, args, env }),
            other => Err(io::Error::other(format!(
                "its GPU has a CDI hook `{other}`, and only `createContainer` is run"
            ))),
        };
        Ok(Devices {
            env: edits.env,
            binds: nodes.chain(mounts).collect(),
            hooks: edits.hooks.into_iter().map(hook).collect::<io::Result<_>>()?,
            groups: edits.additional_gids,
        })
    }
}

#[cfg(not(all(feature = "images", target_os = "linux")))]
mod left_out {
    use std::io;
    use std::path::PathBuf;

    use super::Devices;
    use crate::runtime::process::keeper::launch_spec::Account;

    fn refusal() -> io::Error {
        io::Error::other("containers take Linux, and a program that was built with the `images` feature")
    }

    pub fn account(_: &[PathBuf], _: &str) -> io::Result<(Account, String)> {
        Err(refusal())
    }

    pub fn devices(_: &[String]) -> io::Result<Devices> {
        Err(refusal())
    }
}
