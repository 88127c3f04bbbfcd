//! Debian's `docker-registry` on loopback, and images that other programs have made.

use std::fs::{self, File};
use std::process::{Child, Command};

use crate::{Fleet, Outcome, PATIENCE, until};

#[derive(Debug)]
pub struct Registry {
    /// As `127.0.0.1:PORT`.
    pub addr: String,
    fleet: Fleet,
    child: Child,
}

impl Fleet {
    /// Runs a shell script in its directory, and returns what that printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        Outcome::within(PATIENCE * 4, Command::new("bash").args(["-ec", script]).current_dir(self.path("")))
            .text()
    }

    /// Makes the OCI layout `layout`, in which the tag `base` has BusyBox and the user `app`. It needs root and umoci.
    #[track_caller]
    pub fn base_image(&self) {
        self.sh(r"umoci init --layout layout; umoci new --image layout:base; umoci unpack --image layout:base bundle
            cd bundle/rootfs; mkdir bin etc; mkdir -m 1777 tmp; cp /bin/busybox bin; chroot . /bin/busybox --install -s /bin
            printf 'root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n' >etc/passwd
            printf 'root:x:0:\napp:x:1001:\nextra:x:50:app\n' >etc/group
            cd ../..; umoci repack --image layout:base bundle; rm -r bundle");
    }

    /// Adds a tag to that layout, with one more layer than `from`. `script` changes the files in its directory.
    #[track_caller]
    pub fn add_layer(&self, from: &str, tag: &str, script: &str) {
        self.sh(&format!(
            "umoci unpack --image layout:{from} bundle; (cd bundle/rootfs; {script}\n)
            umoci repack --image layout:{tag} bundle; rm -r bundle"
        ));
    }
}

impl Registry {
    /// `settings` are further lines of its configuration. Those that are indented belong to `http`.
    #[track_caller]
    pub fn start(fleet: &Fleet, settings: &str) -> Self {
        let storage = fleet.path("registry");
        let config = fleet.write(
            "registry.yml",
            format!("version: 0.1\nstorage: {{filesystem: {{rootdirectory: {}}}}}\nhttp:\n  addr: 127.0.0.1:0\n{settings}", storage.display()),
        );
        let log = File::create(fleet.path("registry.log")).expect("the log can be made");
        let child = Command::new("docker-registry")
            .arg("serve")
            .arg(config)
            .stdout(log.try_clone().expect("it is open"))
            .stderr(log)
            .spawn()
            .expect("docker-registry is installed");
        let mut registry = Self { addr: String::new(), fleet: fleet.clone(), child };
        registry.addr = until("the registry", || {
            Some(registry.log().split_once("listening on ")?.1.split_once(['"', ','])?.0.to_owned())
        });
        registry
    }

    /// Copies an image here with skopeo, and returns its name.
    #[track_caller]
    pub fn push(&self, source: &str, name: &str, flags: &str) -> String {
        let name = format!("{}/{name}", self.addr);
        self.fleet
            .sh(&format!("skopeo copy --quiet --dest-tls-verify=false {flags} {source} docker://{name}"));
        name
    }

    /// How often Moorline has asked for the blob with this digest.
    pub fn pulls_of(&self, digest: &str) -> usize {
        let request = format!("/blobs/{digest} HTTP/1.1\" 200");
        self.log().lines().filter(|line| line.contains(&request) && line.contains("moorline/")).count()
    }

    fn log(&self) -> String {
        fs::read_to_string(self.fleet.path("registry.log")).unwrap_or_default()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
