use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use moorline_image::layer::measure;
use moorline_image::stack::Stack;
use moorline_image::unpack::{Owners, unpack};
use moorline_kernel::model::Layer;
use tar_core::EntryType::{self, Char, Directory, Link, Regular, Symlink};
use tar_core::builder::EntryBuilder;

/// The text is a file's bytes, or a link's target.
fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &(kind, path, text) in entries {
        let content = if kind == Regular { text } else { "" };
        let mut header = EntryBuilder::new_ustar();
        header.path(path).entry_type(kind).mode(0o755).unwrap().size(content.len() as u64).unwrap();
        if matches!(kind, Link | Symlink) {
            header.link_name(text);
        }
        if kind == Directory && !text.is_empty() {
            header.add_pax(&format!("SCHILY.xattr.{text}"), "y");
        }
        bytes.extend(header.finish_bytes());
        bytes.extend(content.as_bytes());
        bytes.resize(bytes.len().next_multiple_of(512), 0);
    }
    bytes
}

/// From the top down.
fn unpack_all(dir: &Path, layers: &[Vec<u8>]) -> std::io::Result<Vec<PathBuf>> {
    let mut roots = Vec::new();
    for (number, bytes) in layers.iter().enumerate() {
        let root = dir.join(number.to_string());
        unpack(&bytes[..], &measure(&bytes[..])?, &root, &roots, Owners::Own)?;
        roots.insert(0, root);
    }
    Ok(roots)
}

fn read(roots: &[PathBuf], path: &str) -> String {
    String::from_utf8(Stack(roots.to_vec()).read(path).unwrap()).unwrap()
}

#[test]
fn no_name_or_link_leads_out_of_the_root() {
    let outside = tempfile::tempdir().unwrap();
    fs::write(outside.path().join("victim"), "safe").unwrap();
    let absolute = outside.path().to_str().unwrap();
    let climbing = &*format!("{}{absolute}", "../".repeat(20));
    for there in [absolute, climbing] {
        let victim = &*format!("{there}/victim");
        let link = (Symlink, "link", there);
        let attacks: [&[_]; 8] = [
            &[(Regular, victim, "owned")],
            &[(Regular, "link/victim", "owned")],
            &[(Regular, "link/.wh.victim", "")],
            &[(Regular, "link/.wh..wh..opq", "")],
            &[(Link, "hard", victim), (Regular, "hard", "owned")],
            &[(Link, "hard", "link/victim")],
            &[(Symlink, "file", victim), (Regular, "file", "owned")],
            &[
                (Directory, "swap", ""),
                (Regular, "swap/a", ""),
                (Symlink, "swap", there),
                (Regular, "swap/victim", "owned"),
            ],
        ];
        for attack in attacks {
            for layers in [vec![tar(&[&[link], attack].concat())], vec![tar(&[link]), tar(attack)]] {
                let dir = tempfile::tempdir().unwrap();
                if let Ok(roots) = unpack_all(dir.path(), &layers) {
                    assert_ne!(read(&roots, "link/victim"), "safe");
                    assert_ne!(read(&roots, "hard"), "safe");
                }
                assert_eq!(fs::read_to_string(outside.path().join("victim")).unwrap(), "safe", "{attack:?}");
                assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1);
            }
        }
    }
}

#[test]
fn a_whiteout_hides_only_what_is_below_wherever_it_stands() {
    let lower = tar(&[
        (Regular, "a/old", "1"),
        (Regular, "b/old", "1"),
        (Regular, "c", "1"),
        (Regular, "d/old", "1"),
    ]);
    let upper = tar(&[
        (Regular, "a/.wh.old", ""),
        (Regular, "a/new", "2"),
        (Regular, "a/.wh..wh..opq", ""),
        (Regular, ".wh.b", ""),
        (Regular, "b/new", "2"),
        (Regular, "c", "2"),
        (Regular, ".wh.c", ""),
        (Regular, ".wh.absent", ""),
        // Neither is an instruction to overlayfs.
        (Directory, "d", "user.overlay.opaque"),
        (Char, "d/old", ""),
    ]);
    let dir = tempfile::tempdir().unwrap();
    let roots =
        unpack_all(dir.path(), &[lower, upper, tar(&[(Regular, "e", "3"), (Regular, ".wh..wh..opq", "")])])
            .unwrap();
    let paths = ["a/old", "a/new", "b/old", "b/new", "c", "d/old", "e"];
    assert_eq!(paths.map(|path| read(&roots[1..], path)), ["", "2", "", "2", "2", "1", ""]);
    assert_eq!(paths.map(|path| read(&roots, path)).concat(), "3");
    assert!(
        fs::symlink_metadata(roots[1].join("absent")).is_err()
            && fs::read_dir(roots[1].join("a")).unwrap().count() == 1
    );
}

#[test]
fn a_layer_unpacks_to_no_more_than_it_says_and_to_nothing_else() {
    let attempt = |bytes: &[u8], layer: Layer| {
        let dir = tempfile::tempdir().unwrap();
        unpack(bytes, &layer, &dir.path().join("root"), &[], Owners::Own).unwrap_err().to_string()
    };
    let large = tar(&[(Regular, "large", &"0".repeat(1 << 20))]);
    let layer = measure(&large[..]).unwrap();
    assert!(attempt(&large, Layer { bytes: 1 << 20, ..layer }).contains("more than it says"));
    assert!(attempt(&tar(&[(Regular, "other", "")]), layer).contains("do not match"));
    assert!(attempt(&large[..5000], layer).contains("cut short"));
    // Each directory on the way counts, though a link hides them from the measure.
    let deep = tar(&[(Symlink, "link", &"d/".repeat(500)), (Regular, "link/file", "")]);
    assert!(attempt(&deep, measure(&deep[..]).unwrap()).contains("more than it says"));
    let circle = tar(&[(Symlink, "link", "link"), (Regular, "link/file", "")]);
    assert!(attempt(&circle, measure(&circle[..]).unwrap()).contains("circle"));

    let mut huge = EntryBuilder::new_gnu();
    huge.path("huge").entry_type(Regular).size(65 << 30).unwrap();
    assert!(measure(&huge.finish_bytes()[..]).unwrap_err().to_string().contains("more than 64"));
}

#[test]
fn each_compression_gives_the_same_files_in_several_frames_too() {
    let plain = tar(&[(Regular, "a", "1"), (Regular, "b", "2")]);
    let gzip = |part: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(part).and_then(|()| encoder.finish()).unwrap()
    };
    let expected = measure(&plain[..]).unwrap();
    for squeeze in [gzip, |part: &[u8]| zstd::encode_all(part, 1).unwrap()] {
        let bytes = plain.chunks(700).flat_map(squeeze).collect::<Vec<_>>();
        let layer = measure(&bytes[..]).unwrap();
        assert_eq!(
            (layer.diff_id, layer.bytes, layer.blob.size),
            (expected.diff_id, expected.bytes, bytes.len() as u64)
        );
        assert_eq!(layer.digest, moorline_image::documents::sha256(&bytes));
    }
}
