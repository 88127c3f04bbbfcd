//! The manual: its guides work as printed, and its links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use moorline_tests::Reader;

use crate::support::*;

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// One after another, since they share cargo's lock.
#[test]
fn the_guides_for_rust_work_as_printed() {
    // Cargo finds the workspace from any directory inside it.
    fs::create_dir_all(checkout().join("target")).unwrap();
    for guide in ["embed.md", "sharded-service.md", "faults.md"] {
        let dir = tempfile::tempdir_in(checkout().join("target")).unwrap();
        Reader::new(confined_fleet(), dir.path()).follow(guide);
    }
}

#[test]
#[ignore = "needs root, buildah, curl, and Debian's PostgreSQL and nginx"]
fn the_guide_to_containers_works_as_printed() {
    let fleet = confined_fleet();
    fleet.sh(&format!("cp -r {} .", checkout().join("examples").display()));
    Reader::on_three_machines(fleet).follow("containers.md");
}

#[test]
#[ignore = "needs root, curl and Python"]
fn the_guide_to_a_python_app_works_as_printed() {
    Reader::on_three_machines(confined_fleet()).follow("python.md");
}

#[test]
#[ignore = "needs root"]
fn the_guide_to_recovery_works_as_printed() {
    Reader::on_three_machines(confined_fleet()).follow("recover.md");
}

fn anchor(heading: &str) -> String {
    let kept =
        heading.trim_start_matches(['#', ' ']).chars().filter(|c| c.is_alphanumeric() || " -".contains(*c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let files = ["", "docs", "docs/guides", "sim"].map(|dir| fs::read_dir(checkout().join(dir)).unwrap());
    let files = files.into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut broken = Vec::new();
    for page in files.filter(|path| path.extension().is_some_and(|extension| extension == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.starts_with("https:")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            if !target.exists() || !(heading.is_empty() || has_heading()) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
