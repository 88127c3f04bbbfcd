//! No file makes the reader panic, and no list that is accepted has a path or a link that leads out.
#![no_main]

use std::collections::BTreeMap;

use moorline_fuzz::{envelope, file, stays_below};
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::model::{PackageManifest, Packed};

/// Follows a path as the system would, and panics if that climbs above the root.
fn walk(links: &BTreeMap<&str, &str>, at: &mut Vec<String>, path: &str, hops: &mut u32) {
    assert!(!path.starts_with('/'));
    for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
        if *hops > 40 {
            return;
        } else if name == ".." {
            at.pop().expect("it leads out");
            continue;
        }
        at.push(name.into());
        if let Some(target) = links.get(&*at.join("/")) {
            (_, *hops) = (at.pop(), *hops + 1);
            walk(links, at, target, hops);
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let envelope = envelope(Kind::Package, bytes);
    let _ = moorline::Package::open(file(
        &[&b"moorpkg\n"[..], if bytes.len().is_multiple_of(2) { bytes } else { &envelope }].concat(),
    ));
    // Whoever makes a package can give it true digests.
    let Ok(PackageManifest { head, list, .. }) = codec::decode(Kind::Package, &envelope) else { return };
    let Ok(manifest) = PackageManifest::new(head.name, head.entries, head.variables, list) else { return };
    let _ = moorline::Package::open(file(
        &[&b"moorpkg\n"[..], &codec::encode(Kind::Package, &manifest)[..], bytes].concat(),
    ));
    let links = manifest.list.iter().filter_map(|(path, packed)| {
        if let Packed::Link(target) = packed { Some((&**path, &**target)) } else { None }
    });
    let links = BTreeMap::from_iter(links);
    for (path, _) in &manifest.list {
        assert!(stays_below(path) && links.keys().all(|link| !path.starts_with(&format!("{link}/"))));
        walk(&links, &mut Vec::new(), path, &mut 0);
    }
});
