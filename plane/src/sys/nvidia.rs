//! Finds NVIDIA devices by asking `nvidia-smi`, where that is on the `PATH`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use moorline_kernel::base::clip;
use moorline_kernel::limits;
use moorline_kernel::model::Gpu;

/// A cold driver can take half a minute, and one in trouble can keep it from ever answering.
const PATIENCE: Duration = Duration::from_secs(60);
const SLOW: Duration = Duration::from_secs(2);
const LONGEST: u64 = 64 << 10;

/// A failure is a warning, and no devices. `system_memory` is what a device has if it has none of its own. This blocks.
pub(crate) fn devices(system_memory: u64) -> Vec<Gpu> {
    let Some(program) = find_program() else { return Vec::new() };
    let query = |args| query(&program, args);
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let found = || -> io::Result<_> {
        let listing = query(&["--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"])?;
        let partitioned = visible.as_deref().is_some_and(|visible| visible.contains("MIG-"));
        let partitions = if partitioned { partitions(&query(&["-L"])?) } else { Vec::new() };
        Ok(select(parse(&listing, system_memory), partitions, visible.as_deref()))
    };
    found().unwrap_or_else(|error| {
        tracing::warn!("nvidia-smi failed, so no NVIDIA device is offered: {error}");
        Vec::new()
    })
}

/// Trying to start it would cost a process on every machine without it, and would blame it for any closed directory on the `PATH`.
fn find_program() -> Option<PathBuf> {
    let name = format!("nvidia-smi{}", std::env::consts::EXE_SUFFIX);
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(&name)).find(|file| file.is_file())
}

fn query(program: &Path, args: &[&str]) -> io::Result<String> {
    let mut child = Command::new(program)
        .args(args)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let stdout = child.stdout.take().expect("it was piped");
    let (done, output) = mpsc::channel();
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
    let listing = output.recv_timeout(SLOW).or_else(|_| {
        tracing::info!("waiting for nvidia-smi");
        output.recv_timeout(PATIENCE - SLOW)
    });
    let listing = listing.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    if listing.is_err() {
        crate::sys::os::kill(id);
    }
    drop(reap);
    listing
}

/// Each device with its index, which is not its line's: a device that has been lost has a message in place of one.
fn parse(listing: &str, system_memory: u64) -> Vec<(usize, Gpu)> {
    let device = |line: &str| {
        let (index, rest) = line.split_once(',')?;
        let (id, rest) = rest.split_once(',')?;
        let (model, mebibytes) = rest.rsplit_once(',')?;
        // Devices that share the system's memory report `[N/A]`, or that it is not supported.
        let shared = ["N/A", "Not Supported"].iter().any(|word| mebibytes.contains(word));
        let own = mebibytes.trim().parse::<u32>().map_or(0, |mebibytes| u64::from(mebibytes) << 20);
        // A Jetson's lacks the prefix by which CUDA knows it for one.
        let id = format!("GPU-{}", id.trim().trim_start_matches("GPU-")).parse().ok()?;
        let model = clip(model.trim(), limits::TEXT_BYTES);
        let memory = if shared { system_memory } else { own };
        Some((index.trim().parse().ok()?, Gpu { id, model, memory }))
    };
    let noted = |line: &str| {
        device(line).or_else(|| {
            tracing::warn!("nvidia-smi said: {}", clip(line, limits::TEXT_BYTES));
            None
        })
    };
    listing.lines().filter(|line| !line.trim().is_empty()).filter_map(noted).collect()
}

/// The MIG devices in the output of `-L`, where each follows the GPU that it is a part of.
fn partitions(listing: &str) -> Vec<Gpu> {
    let mut model = "";
    let mut found = Vec::new();
    for (about, id) in
        listing.lines().filter_map(|line| line.trim().strip_suffix(')')?.rsplit_once("(UUID: "))
    {
        if let Some((_, name)) = about.strip_prefix("GPU ").and_then(|about| about.split_once(':')) {
            model = name.trim();
        } else if let (Some(profile), Ok(id)) = (about.split_whitespace().nth(1), id.parse()) {
            // A profile such as `1g.10gb` rounds its memory up, by up to a twentieth.
            let gibibytes =
                profile.split(['.', '+']).find_map(|part| part.strip_suffix("gb")?.parse::<u32>().ok());
            let memory = (u64::from(gibibytes.unwrap_or(0)) << 30) / 20 * 19;
            found.push(Gpu {
                id,
                model: clip(&format!("{model} MIG {profile}"), limits::TEXT_BYTES),
                memory,
            });
        }
    }
    found
}

/// A node that was itself given `visible` devices, by index or by the start of a UUID, offers only those.
fn select(whole: Vec<(usize, Gpu)>, partitions: Vec<Gpu>, visible: Option<&str>) -> Vec<Gpu> {
    let given = |index: Option<usize>, gpu: &Gpu| {
        let names = |name: &str| match name.parse() {
            Ok(number) => Some(number) == index,
            Err(_) => {
                name.contains('-')
                    && (gpu.id.starts_with(name) || gpu.id.trim_start_matches("GPU-").starts_with(name))
            }
        };
        visible.is_none_or(|list| list.split(',').map(str::trim).any(names))
    };
    let whole = whole.into_iter().filter(|(index, gpu)| given(Some(*index), gpu)).map(|(_, gpu)| gpu);
    whole.chain(partitions.into_iter().filter(|gpu| given(None, gpu))).take(limits::ITEMS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTING: &str = "0, GPU-aa, NVIDIA A10, 23028\r\n\nUnable to determine the device handle, for GPU1, sorry, again\n\
                           2, GPU-bb, Odd, Name, [N/A]\n3, 36baf986-26a8, Orin (nvgpu), [N/A]\n";
    const PARTITIONS: &str = "GPU 0: NVIDIA A100 (UUID: GPU-aa)\n  MIG 1g.10gb     Device  0: (UUID: MIG-11)\n  \
                              MIG 3g.40gb     Device  1: (UUID: MIG-22)\n";

    fn found(visible: Option<&str>) -> Vec<(String, String, u64)> {
        let partitions = visible.map(|_| partitions(PARTITIONS)).unwrap_or_default();
        let gpus = select(parse(LISTING, 64 << 30), partitions, visible).into_iter();
        gpus.map(|gpu| (gpu.id.to_string(), gpu.model, gpu.memory >> 20)).collect()
    }

    #[test]
    fn a_listing_is_read_as_far_as_it_is_about_devices() {
        let all = [
            ("GPU-aa", "NVIDIA A10", 23028),
            ("GPU-bb", "Odd, Name", 65536),
            ("GPU-36baf986-26a8", "Orin (nvgpu)", 65536),
        ];
        assert_eq!(found(None), all.map(|(id, model, memory)| (id.into(), model.into(), memory)));
    }

    #[test]
    fn a_selection_goes_by_the_drivers_index_a_uuid_or_a_partition() {
        let ids = |visible| found(Some(visible)).into_iter().map(|(id, ..)| id).collect::<Vec<_>>().join(" ");
        assert_eq!(
            ["2", "1", "", "GPU-b, 0", "36baf986-26"].map(ids),
            ["GPU-bb", "", "", "GPU-aa GPU-bb", "GPU-36baf986-26a8"]
        );
        assert_eq!(found(Some("MIG-22")), [("MIG-22".into(), "NVIDIA A100 MIG 3g.40gb".into(), 38912)]);
    }
}
