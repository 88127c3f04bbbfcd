//! Finds NVIDIA devices by asking `nvidia-smi`, where that is on the `PATH`.

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use moorline_kernel::base::clip;
use moorline_kernel::limits;
use moorline_kernel::model::Gpu;

/// A driver in trouble can keep it from ever answering.
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST: u64 = 64 << 10;

/// A failure is a warning, and no devices. This blocks.
pub(crate) fn devices() -> Vec<Gpu> {
    match query() {
        Ok(listing) => parse(&listing, std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref()),
        Err(error) => {
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!("nvidia-smi failed, so no NVIDIA device is offered: {error}");
            }
            Vec::new()
        }
    }
}

fn query() -> io::Result<String> {
    let mut child = Command::new("nvidia-smi")
        .args(["--query-gpu=uuid,name,memory.total", "--format=csv,noheader,nounits"])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let (stdout, (done, output)) = (child.stdout.take().expect("it was piped"), mpsc::channel());
    let id = child.id();
    let (reap, reaped) = mpsc::channel::<()>();
    // A process that is stuck in the driver cannot even be killed, so this thread is left to wait for it.
    std::thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        let read = stdout.take(LONGEST).read_to_end(&mut bytes);
        let _ = done.send(read.map(|_| String::from_utf8_lossy(&bytes).into_owned()));
        // Until it is reaped, its id cannot pass to another process.
        let _ = reaped.recv();
        let _ = child.wait();
    })?;
    let listing = output.recv_timeout(PATIENCE).unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    if listing.is_err() {
        crate::os::kill(id);
    }
    drop(reap);
    listing
}

/// A node that was itself given `visible` devices, by index or by the start of a UUID, offers only those.
fn parse(listing: &str, visible: Option<&str>) -> Vec<Gpu> {
    let device = |line: &str| {
        let (id, (model, mebibytes)) =
            line.split_once(',').and_then(|(id, rest)| Some((id, rest.rsplit_once(',')?)))?;
        // Devices that share the system's memory report `[N/A]`.
        let memory = mebibytes.trim().parse::<u32>().map_or(0, |mebibytes| u64::from(mebibytes) << 20);
        let id = Some(id.trim()).filter(|id| id.starts_with("GPU-"))?.parse().ok()?;
        Some(Gpu { id, model: clip(model.trim(), limits::TEXT_BYTES), memory })
    };
    let noted = |line: &str| {
        device(line).or_else(|| {
            tracing::warn!("nvidia-smi said: {}", clip(line, limits::TEXT_BYTES));
            None
        })
    };
    let given = |(index, gpu): &(usize, Gpu)| {
        let names =
            |name: &str| name.parse() == Ok(*index) || (name.starts_with("GPU-") && gpu.id.starts_with(name));
        visible.is_none_or(|list| list.split(',').map(str::trim).any(names))
    };
    let all = listing.lines().filter(|line| !line.trim().is_empty()).filter_map(noted).enumerate();
    all.filter(given).map(|(_, gpu)| gpu).take(limits::ITEMS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_is_read_as_far_as_it_is_about_devices() {
        let listing = "GPU-aa, NVIDIA A10, 23028\r\n\nUnable to determine the device handle, for GPU2, sorry\n\
                       GPU-bb, Odd, Name, [N/A]\n";
        let found = |visible| {
            parse(listing, visible).into_iter().map(|gpu| (gpu.model, gpu.memory >> 20)).collect::<Vec<_>>()
        };
        assert_eq!(found(None), [("NVIDIA A10".to_owned(), 23028), ("Odd, Name".to_owned(), 0)]);
        assert_eq!(
            (found(Some("1")), found(Some("GPU-b"))),
            (found(None)[1..].to_vec(), found(None)[1..].to_vec())
        );
        assert_eq!(found(Some("")), []);
    }
}
