//! No manifest that is accepted has a path that leads out or through a link, and its pages read back.
#![no_main]

use moorline_fuzz::{envelope, stays_below};
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::model::{
    Content, Header, Manifest, ManifestEntry, ManifestPage, PageReader, Segment, VolumeId,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let bytes = envelope(Kind::Stream, bytes);
    if let Ok((header, pages)) = codec::decode::<(Header, Vec<ManifestPage>)>(Kind::Stream, &bytes) {
        let mut reader = PageReader::new(header);
        let _ = pages.into_iter().try_for_each(|page| reader.add(page)).and_then(|()| reader.finish());
    }
    // The source can give its entries true digests.
    let Ok((entries, segments)) = codec::decode::<(Vec<ManifestEntry>, Vec<Segment>)>(Kind::Stream, &bytes)
    else {
        return;
    };
    let Ok(manifest) = Manifest::new(VolumeId(1), 1, entries, segments) else { return };
    for entry in &manifest.entries()[1..] {
        assert!(stays_below(&String::from_utf8_lossy(&entry.path)));
        let within = |other: &&ManifestEntry| {
            entry.path.strip_prefix(&other.path[..]).is_some_and(|rest| rest.starts_with(b"/"))
        };
        assert!(manifest.entries().iter().filter(within).all(|other| other.content == Content::Directory));
    }
    let mut reader = PageReader::new(manifest.header());
    manifest.pages().try_for_each(|page| reader.add(page)).expect("its own pages fit");
    assert_eq!(reader.finish().expect("they are all there").entries(), manifest.entries());
});
