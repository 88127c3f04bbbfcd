//! Images from Debian's registry and from archives, as umoci, buildah and skopeo make them; and how they spread.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use moorline_tests::{Fleet, Member, Network, Registry, column, until, until_eq};
use serde_json::{Value, json};

use crate::support::*;

/// What is at each path, but for what the host provides. Hard links have the first path of their file.
fn tree(root: &Path) -> BTreeMap<PathBuf, String> {
    const PROVIDED: [&str; 7] =
        ["proc", "sys", "dev", "moorline", "etc/hosts", "etc/resolv.conf", "etc/hostname"];
    let mut found = BTreeMap::new();
    let mut inodes = BTreeMap::new();
    let mut left = vec![PathBuf::new()];
    while let Some(name) = left.pop() {
        let path = root.join(".").join(&name);
        let meta = fs::symlink_metadata(&path).unwrap();
        let content = if meta.is_dir() {
            let mut names = Vec::from_iter(
                fs::read_dir(&path).unwrap().map(|entry| name.join(entry.unwrap().file_name())),
            );
            names.sort();
            left.extend(
                names.into_iter().filter(|name| !PROVIDED.iter().any(|other| name == Path::new(other))),
            );
            String::new()
        } else if meta.is_file() {
            let first = inodes.entry(meta.ino()).or_insert(name.clone());
            format!("{} {} {}", blake3::hash(&fs::read(&path).unwrap()), meta.mtime(), first.display())
        } else {
            format!("{:?} {}", path.read_link().ok(), meta.mtime())
        };
        let attributes = BTreeMap::from_iter(
            xattr::list(&path).unwrap().map(|key| (key.clone(), xattr::get(&path, key).unwrap())),
        );
        found.insert(
            name,
            format!("{:o} {}:{} {content} {attributes:?}", meta.mode(), meta.uid(), meta.gid()),
        );
    }
    found
}

/// Runs the image, and compares its root with what `umoci unpack` makes of `layout`.
#[track_caller]
pub fn assert_unpacks_as_umoci_does(fleet: &Fleet, node: &Member, image: &str, layout: &str) {
    fleet.write(
        "idle.json",
        json!({"name": "idle", "image": image, "command": ["sleep", "600"], "update": {"min_ready": "0s"}})
            .to_string(),
    );
    node.json("apply idle.json --wait --timeout 60s");
    let worker =
        node.workers().into_iter().find(|worker| worker.env()["MOORLINE_WORKLOAD"] == "idle").unwrap();
    fleet.sh(&format!("rm -rf theirs; umoci unpack --image {layout} theirs"));
    let (ours, theirs) =
        (tree(format!("/proc/{}/root", worker.0).as_ref()), tree(&fleet.path("theirs/rootfs")));
    let differences =
        Vec::from_iter(ours.keys().chain(theirs.keys()).filter(|path| ours.get(*path) != theirs.get(*path)));
    let shown =
        Vec::from_iter(differences.iter().take(5).map(|path| (path, ours.get(*path), theirs.get(*path))));
    assert!(shown.is_empty() && ours.len() > 100, "{image}: {shown:#?}");
    node.json("unload idle --wait");
}

fn layers(fleet: &Fleet, image: &str) -> Vec<String> {
    let shown: Value =
        serde_json::from_str(&fleet.sh(&format!("skopeo inspect --tls-verify=false docker://{image}")))
            .unwrap();
    serde_json::from_value(shown["Layers"].clone()).unwrap()
}

/// Runs a script in the image as a job, and returns its output.
#[track_caller]
fn run_in(fleet: &Fleet, node: &Member, image: &str, script: &str) -> String {
    shell_job(fleet, node, script, json!({"image": image}))
}

#[test]
#[ignore = "needs root, docker-registry, umoci, skopeo and attr"]
fn a_root_is_what_umoci_unpacks_in_every_format() {
    let fleet = confined_fleet();
    fleet.base_image();
    fleet.add_layer(
        "base",
        "one",
        r"mkdir -p own/deep/er gone/sub emptied usr/lib kind; ln -s usr/lib lib; echo a >gone/sub/a; echo b >emptied/b
        chown 999:998 own; chmod 2750 own; setfattr -n user.dir -v d own; echo x >own/deep/er/x; echo f >file; echo o >old
        echo s >suid; chown 7:8 suid; chmod 4755 suid; ln suid twin; setfattr -n user.note -v hi suid; mkfifo fifo
        echo c >capable; setfattr -n security.capability -v 0sAQAAAgAEAAAAAAAAAAAAAAAAAAA= capable; ln -s /nowhere dangling
        echo long >$(printf 'n%.0s' {1..200}); echo odd >$'caf\xe9 ,:\\'",
    );
    fleet.add_layer(
        "one",
        "two",
        "rm -r gone old kind file; echo k >kind; mkdir file; echo y >own/deep/er/y; chmod 600 capable",
    );
    // What umoci itself never writes: an opaque whiteout after a sibling, a path through a link, and a link to a lower file.
    fleet.sh("mkdir -p raw/emptied raw/lib raw/own/deep; cd raw; touch emptied/new emptied/.wh..wh..opq lib/through own/deep/.wh.absent
        touch twin; ln twin triplet; tar -cf ../raw.tar --no-recursion emptied/new emptied/.wh..wh..opq lib/through twin triplet
        tar --delete -f ../raw.tar twin; cd ..; umoci raw add-layer --image layout:two --tag app raw.tar
        skopeo copy --quiet oci:layout:app oci-archive:oci.tar; skopeo copy --quiet oci:layout:app docker-archive:saved.tar:app:1");
    let registry = Registry::start(&fleet, "");
    let images = [
        registry.push("oci:layout:app", "app:oci", ""),
        registry.push("oci:layout:app", "app:docker", "--format v2s2"),
        format!("{}/zstd/app", registry.addr),
        "oci.tar".into(),
        "./saved.tar".into(),
    ];
    fleet.sh("skopeo copy --quiet --dest-compress-format zstd oci:layout:app oci:squeezed:app; grep -rq tar+zstd squeezed");
    registry.push("oci:squeezed:app", "zstd/app", "--preserve-digests");
    for (number, image) in images.iter().enumerate() {
        // A new node each time, so that none has the layers already.
        assert_unpacks_as_umoci_does(&fleet, &fleet.up(&format!("n{number}"), ""), image, "layout:app");
    }
}

#[test]
#[ignore = "needs root, docker-registry, umoci, skopeo and buildah"]
fn a_tag_is_pinned_each_layer_is_pulled_once_and_a_rollback_needs_no_registry() {
    let fleet = confined_fleet();
    fleet.base_image();
    for version in ["v1", "v2"] {
        fleet.add_layer("base", version, &format!("echo {version} >version"));
    }
    let registry = Registry::start(&fleet, "");
    let image = format!("{}/app:stable", registry.addr);
    let publish = |version: &str| {
        fleet.sh(&format!(
            "umoci config --image layout:base --tag arm --architecture arm64
            buildah() {{ command buildah --root $PWD/storage --runroot $PWD/run --storage-driver vfs \"$@\"; }}
            buildah manifest create {version}; buildah manifest add {version} oci:layout:arm; buildah manifest add {version} oci:layout:{version}
            buildah manifest push --quiet --all --tls-verify=false {version} docker://{image}"
        ));
        layers(&fleet, &image)
    };
    let (controller, hosts) = fleet.cluster(["", ""]);
    let script = "cat /version; exec sleep 600";
    fleet.write(
        "app.toml",
        format!("name = 'app'\nimage = '{image}'\nreplicas = 2\ncommand = ['sh', '-c', '{script}']"),
    );
    let apply = || controller.json("apply app.toml --wait --timeout 60s")[0]["change"].clone();
    let running = || {
        let workers = hosts.iter().flat_map(Member::workers);
        Vec::from_iter(
            workers.filter_map(|worker| fs::read_to_string(format!("/proc/{}/root/version", worker.0)).ok()),
        )
    };

    let first = publish("v1");
    assert_eq!([apply(), apply()], ["created", "unchanged"]);
    let second = publish("v2");
    controller.json("scale app 3 --wait");
    assert_eq!(running(), ["v1\n"; 3]);
    assert_eq!(apply(), "updated");
    until_eq(["v2\n"; 2], running);
    assert_eq!([&first[0], &first[1], &second[1]].map(|layer| registry.pulls_of(layer)), [1, 1, 1]);
    assert!(hosts.iter().all(|host| fs::read_dir(host.dir.join("packages")).unwrap().count() <= 3));

    drop(registry);
    assert_has(controller.run("apply app.toml").error(1, "unreachable"), &["cannot pull", &image]);
    controller.json("rollback app --wait");
    assert!(running().iter().all(|version| version == "v1\n"));
    let definition = controller.json("definition app");
    assert_has(definition["image"].as_str().unwrap(), &[&format!("{image}@sha256:")]);
    fleet.write("again.json", definition.to_string());
    controller.json("apply again.json --wait --timeout 60s");
    assert_eq!(column(&controller.json("image ls"), "name"), [image.clone(), image]);
}

#[test]
#[ignore = "needs root, docker-registry, umoci and skopeo"]
fn a_login_comes_from_a_secret_that_no_call_can_read() {
    let fleet = confined_fleet();
    fleet.base_image();
    fleet.sh(r#"perl -e 'print "ci:", crypt("hunter2", q($2b$04$abcdefghijklmnopqrstuu)), "\n"' >users"#);
    let auth = format!("auth: {{htpasswd: {{realm: test, path: {}}}}}", fleet.path("users").display());
    let registry = Registry::start(&fleet, &auth);
    let image = registry.push("oci:layout:base", "app", "--dest-creds ci:hunter2");
    let node = fleet.up("solo", "");
    let submit = |secret: &str| {
        let registry = if secret.is_empty() { json!({}) } else { json!({"secret": secret}) };
        fleet.write(
            "job.json",
            json!({"image": image, "registry": registry, "command": ["true"]}).to_string(),
        );
        node.run("job submit job.json --wait")
    };
    for (flags, value) in
        [("right", "ci:hunter2\n"), ("wrong", "ci:other"), ("kept --workload db", "ci:hunter2")]
    {
        node.feed(&format!("secret set {flags}"), value).json();
    }
    assert_has(submit("").error(1, "forbidden"), &["registry.secret"]);
    assert_has(submit("wrong").error(1, "forbidden"), &["refuses its login"]);
    assert_has(submit("kept").error(1, "forbidden"), &["limited to other workloads"]);
    assert_has(submit("absent").error(1, "not-found"), &["moorline secret set absent"]);
    assert_eq!(submit("right").json()["state"], "succeeded");
    let written = r#"{"Image":{"Login":{"secret":"right","workload":null}}}"#;
    assert!(serde_json::from_str::<moorline_kernel::api::Request>(written).is_err());
    assert!(!node.log().contains("hunter2"));
}

#[test]
#[ignore = "needs root, docker-registry, umoci, skopeo and openssl"]
fn a_registry_with_tls_is_believed_only_under_a_known_certificate() {
    let fleet = confined_fleet();
    fleet.base_image();
    fleet.sh(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
        -subj /CN=registry -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    );
    let [certificate, key] = ["cert.pem", "key.pem"].map(|name| fleet.path(name));
    let tls = format!("  tls: {{certificate: {}, key: {}}}", certificate.display(), key.display());
    let registry = Registry::start(&fleet, &tls);
    let submit = format!("job submit --wait --image {} -- true", registry.push("oci:layout:base", "app", ""));
    assert_has(fleet.up("wary", "").run(&submit).error(1, "unreachable"), &["add its certificate"]);
    let mut node = fleet.member("knowing");
    node.start_with("up --listen 127.0.0.1:0", |command| _ = command.env("SSL_CERT_FILE", &certificate));
    assert_eq!(node.json(&submit)["state"], "succeeded");
}

#[test]
#[ignore = "needs root, umoci and skopeo"]
fn no_image_gets_past_a_revocation_or_a_host_that_wants_packages() {
    let fleet = confined_fleet();
    fleet.base_image();
    fleet.sh("skopeo copy --quiet oci:layout:base oci-archive:a.tar; skopeo copy --quiet oci:layout:base docker-archive:b.tar");
    let signer = format!("--trust-signer {}", fleet.member("signer").id);
    let (controller, hosts) = fleet.cluster(["--packages-only", &signer, "--package-cache 1MiB", ""]);
    fleet.write("app.toml", "name = 'app'\nimage = 'a.tar'\nreplicas = 2\ncommand = ['sleep', '600']");
    controller.json("apply app.toml --wait --timeout 60s");
    assert_eq!(hosts.each_ref().map(|host| host.workers().len()), [0, 0, 0, 2]);
    assert_has(
        controller.json("explain app").to_string(),
        &["running only packages", "--trust-signer", "cache"],
    );

    controller.json(&format!("image revoke {}", controller.json("image ls")[0]["digest"].as_str().unwrap()));
    until_eq((0, 0), || {
        (hosts[3].workers().len(), fs::read_dir(hosts[3].dir.join("packages")).unwrap().count())
    });
    for archive in ["a.tar", "b.tar"] {
        controller.run(&format!("job submit --image {archive} -- true")).error(1, "revoked");
    }
}

#[test]
#[ignore = "needs root, docker-registry, umoci, skopeo and iproute2"]
fn hosts_fetch_a_layer_from_each_other_and_not_from_the_controller() {
    const BYTES: u64 = 12 << 20;
    let fleet = confined_fleet();
    fleet.base_image();
    fleet.add_layer("base", "large", &format!("head -c {BYTES} /dev/urandom >large"));
    fleet.sh("skopeo copy --quiet oci:layout:large oci-archive:large.tar");
    let controller = fleet.up("controller", "--no-host");
    let join = |n| fleet.joined(&format!("h{n}"), &controller, "--listen 127.0.0.1:0");
    let mut hosts = Vec::from_iter((0..4).map(join));
    let script = "sha256sum /large; exec sleep 600";
    fleet.write(
        "app.toml",
        format!(
            "name = 'app'\nimage = 'large.tar'\nreplicas = 'every-host'\ncommand = ['sh', '-c', '{script}']"
        ),
    );
    controller.json("apply app.toml --wait --timeout 60s");
    // One that comes later is not held up by a peer that has stopped answering.
    hosts[1].freeze();
    hosts.push(join(4));
    until("the late host's run", || hosts[4].workers().pop());
    hosts[1].thaw();
    let served = controller.bytes_served();
    assert!((BYTES..2 * BYTES).contains(&served), "{served}");
}

#[test]
#[ignore = "needs root, docker-registry, umoci, skopeo and iproute2"]
fn a_host_with_no_route_to_the_registry_runs_the_image() {
    moorline_tests::private_network();
    let (network, fleet) = (Network::new(1), confined_fleet());
    let host_ip = network.place(0).ip;
    fleet.sh(
        "ip link add out type veth peer name far; ip addr add 198.51.100.1/24 dev out; ip link set out up",
    );
    network.take_interface(0, "far", "198.51.100.2/24");
    fleet.base_image();
    let registry = Registry::start(&fleet, "");
    let image = registry.push("oci:layout:base", "app", "");
    let controller = fleet.member("controller").started("up --no-host --listen 198.51.100.1:0");
    let _host =
        fleet.member("host").at(network.place(0)).started(&format!("host --join {}", controller.invite("")));
    assert_has(run_in(&fleet, &controller, &image, "ip addr"), &[&host_ip.to_string()]);
}
