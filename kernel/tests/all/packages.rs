//! What a package's manifest may say.

use moorline_kernel::base::Name;
use moorline_kernel::model::{Blob, PackageManifest, Packed};

use crate::key;

fn file() -> Packed {
    Packed::File { content: Blob::of(b"x"), executable: true }
}

fn with(path: &str, packed: Packed) -> Option<PackageManifest> {
    let list = [
        ("run", file()),
        ("a", Packed::Directory),
        ("a/b", Packed::Directory),
        ("a/b/up", Packed::Link("../..".into())),
        (path, packed),
    ];
    let list = list.map(|(path, packed)| (path.to_owned(), packed)).into();
    PackageManifest::new(Name::lossy("app"), [(Name::lossy("any"), "run".into())].into(), [].into(), list)
        .ok()
}

#[test]
fn no_path_leads_out_of_a_package_or_through_a_link() {
    assert!(["new", "a/new", "a/b/..."].into_iter().all(|path| with(path, file()).is_some()));
    for path in [
        "",
        ".",
        "..",
        "/",
        "/new",
        "../new",
        "a/..",
        "a/../new",
        "a//new",
        "a/",
        "a",
        "run/new",
        "a/b/up/new",
        "no/new",
        "n\0",
    ] {
        assert!(with(path, file()).is_none(), "{path}");
    }
}

#[test]
fn no_link_leads_out_of_a_package_even_by_way_of_another() {
    let allows = |path, target: &str| with(path, Packed::Link(target.into())).is_some();
    assert!(
        allows("link", "run")
            && allows("link", "./a/b/up/run")
            && allows("a/link", "../run")
            && allows("a/b/link", "../../a/")
    );
    for (path, target) in [
        ("link", ".."),
        ("link", "/etc"),
        ("link", ""),
        ("a/link", "../.."),
        ("a/link", "./.././../x"),
        ("link", "a/b/up/.."),
        ("link", "a/../.."),
    ] {
        assert!(!allows(path, target), "{path} -> {target}");
    }
}

#[test]
fn a_signature_covers_the_name_the_entry_points_and_every_file() {
    let mut signed = with("other", file()).unwrap();
    signed.sign(&key(1));
    assert_eq!(signed.check(), Ok(()));
    let edits: [fn(&mut PackageManifest); 6] = [
        |manifest| _ = manifest.head.variables.insert("LD_PRELOAD".into()),
        |manifest| manifest.head.name = Name::lossy("else"),
        |manifest| _ = manifest.head.entries.insert(Name::lossy("any"), "other".into()),
        |manifest| manifest.list[4].1 = Packed::File { content: Blob::of(b"y"), executable: true },
        |manifest| {
            (manifest.head, manifest.list) =
                with("else", file()).map(|other| (other.head, other.list)).unwrap()
        },
        |manifest| {
            manifest.signatures =
                manifest.signatures.values().map(|signed| (key(2).id(), signed.clone())).collect()
        },
    ];
    for (number, edit) in edits.into_iter().enumerate() {
        let mut edited = signed.clone();
        edit(&mut edited);
        assert!(edited.check().is_err(), "edit {number}");
    }
}
