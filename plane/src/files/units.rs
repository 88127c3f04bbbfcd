//! Sizes, durations and cores as users write them. A spelling that other tools read in two ways is refused.

use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode, clip};
use moorline_kernel::limits;

/// A leading number, the letters after it, and the rest.
fn quantity(text: &str) -> Option<(f64, &str, &str)> {
    let (number, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let rest = rest.trim_start();
    let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
    Some((number.parse().ok()?, unit, rest.trim_start()))
}

/// Reads a duration as files and flags spell it: `500ms`, `30s`, `5m`, `1h30m` or `2d`, up to a year.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    duration(text, limits::DURATION)
}

/// Reads the life of an invitation or the grace of a key: a duration of up to ten years, in which `y` is 365 days.
pub fn parse_lifetime(text: &str) -> Result<Duration, Error> {
    duration(text, limits::INVITATION_LIFE)
}

fn duration(text: &str, longest: Duration) -> Result<Duration, Error> {
    let invalid =
        |fix: &str| ErrorCode::Invalid.with(format!("`{}` is not a duration: {fix}", clip(text, 60)));
    let advice = "write a number and a unit, such as 500ms, 30s, 5m, 1h or 2d";
    let mut rest = text.trim();
    let mut millis = 0.0;
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    loop {
        let (number, unit, after) = quantity(rest).ok_or_else(|| invalid(advice))?;
        millis += number
            * match unit.to_ascii_lowercase().as_str() {
                _ if unit == "M" => {
                    return Err(invalid("`M` could mean minutes or months; write `m` for minutes"));
                }
                "ms" => 1.0,
                "s" | "sec" | "secs" | "second" | "seconds" => 1e3,
                "m" | "min" | "mins" | "minute" | "minutes" => 60e3,
                "h" | "hr" | "hour" | "hours" => 3600e3,
                "d" | "day" | "days" => 86400e3,
                "w" | "week" | "weeks" => 7.0 * 86400e3,
                "y" | "year" | "years" if longest > limits::DURATION => 365.0 * 86400e3,
                _ => return Err(invalid(advice)),
            };
        if after.is_empty() {
            let duration = Duration::from_millis(millis.round() as u64);
            return if duration <= longest {
                Ok(duration)
            } else {
                Err(invalid(&format!("the longest is {}d", longest.as_secs() / 86400)))
            };
        }
        rest = after;
    }
}

/// Reads a size as files do, such as `512MiB` or `2GB`.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    let invalid = |fix: String| ErrorCode::Invalid.with(format!("`{}` is not a size: {fix}", clip(text, 60)));
    let advice = || invalid("write a number and a unit, such as 512MiB or 2GB".into());
    let (number, unit, _) =
        quantity(text.trim()).filter(|(_, _, rest)| rest.is_empty()).ok_or_else(advice)?;
    let unit = unit.to_ascii_uppercase();
    let power = |prefix: &str| {
        ["K", "M", "G", "T"].iter().position(|p| *p == prefix).map(|at| at as i32 + 1).ok_or_else(advice)
    };
    let bytes = match unit.split_at(unit.len().min(1)) {
        ("B", "") => number,
        // A large bare number is a count of bytes. A small one was probably meant as something else.
        ("", _) if number == 0.0 || number >= f64::from(1 << 20) => number,
        ("", _) => return Err(invalid(format!("it needs a unit, such as {number}MiB"))),
        (prefix, "") if power(prefix).is_ok() => {
            return Err(invalid(format!(
                "tools disagree on what it means; write {number}{prefix}iB or {number}{prefix}B"
            )));
        }
        (prefix, "B") => number * 1000f64.powi(power(prefix)?),
        (prefix, "I" | "IB") => number * 1024f64.powi(power(prefix)?),
        _ => return Err(advice()),
    };
    if bytes > 2f64.powi(53) { Err(invalid("it is too large".into())) } else { Ok(bytes.round() as u64) }
}

/// The size, exactly, in the largest binary unit that divides it.
pub(crate) fn exact_size(bytes: u64) -> String {
    let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
    let (unit, shift) = units
        .into_iter()
        .find(|(_, shift)| bytes > 0 && bytes.trailing_zeros() >= *shift)
        .unwrap_or(("B", 0));
    format!("{}{unit}", bytes >> shift)
}

pub(crate) fn cpu_millis(cores: f64) -> Result<u64, Error> {
    match cores == 0.0 || (0.001..=1e6).contains(&cores) {
        true => Ok((cores * 1000.0).round() as u64),
        false => {
            Err(ErrorCode::Invalid
                .with(format!("cpu must be 0, or from 0.001 to 1000000 cores, not {cores}")))
        }
    }
}

/// The number of devices, and the thousandths of each.
pub(crate) fn gpu_amount(devices: f64) -> Result<(u32, u32), Error> {
    if (0.001..1.0).contains(&devices) {
        // Down, so that three thirds fit.
        Ok((1, (devices * 1000.0 + 1e-6) as u32))
    } else if devices.fract() == 0.0 && (0.0..=limits::ITEMS as f64).contains(&devices) {
        Ok((devices as u32, 1000))
    } else {
        let advice = "a share of one device from 0.001, or a whole number of devices up to 128";
        Err(ErrorCode::Invalid.with(format!("gpu must be {advice}, not {devices}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clear_spellings_are_read_and_doubtful_ones_refused() {
        for (text, bytes) in [
            ("256MiB", 256 << 20),
            ("1.5 gib", 3 << 29),
            ("2GB", 2_000_000_000),
            ("64Mi", 64 << 20),
            ("7B", 7),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes);
            assert_eq!(parse_size(&exact_size(bytes)).unwrap(), bytes);
        }
        for text in ["512m", "1G", "512", "-1MiB", "1,5GiB", "1e3MiB", "MiB", "9999999TiB", "1XB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        for (text, millis) in
            [("500ms", 500), ("1.5s", 1500), ("1h 30m", 5_400_000), (" 5 S ", 5000), ("0", 0)]
        {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_millis(millis));
        }
        for text in ["5", "1M", "", "-1s", "1y", "366d", "1s5"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
        assert_eq!(parse_lifetime("10y"), Ok(Duration::from_secs(3650 * 86400)));
        assert!(parse_lifetime("10y 1w").is_err());
    }
}
