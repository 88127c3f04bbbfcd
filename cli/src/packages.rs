//! `pack` and `package`.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use moorline::{Error, ErrorCode, NodeId, Package, PackageInfo, Plane, Result, SigningKey};
use serde_json::json;

use crate::output::{Output, io_error, note, or_dash, table};
use crate::progress::Progress;

#[derive(Debug, clap::Args)]
pub struct Pack {
    /// The directory with the program and its files
    #[arg(value_name = "DIR")]
    source: PathBuf,
    /// The package's file [default: NAME.moor]
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The package's name [default: the directory's]
    #[arg(long)]
    name: Option<String>,
    /// The file to run, perhaps only on an OS or an OS-ARCH. Repeatable [default: the only executable file]
    #[arg(long, value_name = "[PLATFORM=]PATH")]
    entry: Vec<String>,
    /// A variable that it may be given on a host with --packages-only. Repeatable
    #[arg(long, value_name = "NAME")]
    env: Vec<String>,
    /// A key from `package keygen` to sign with. Repeatable [default: signing.key in the state directory, made if need be]
    #[arg(long, value_name = "FILE")]
    key: Vec<PathBuf>,
}

#[derive(Debug, Subcommand)]
pub enum PackageVerb {
    /// Make a signing key, and print its public half
    Keygen {
        /// A new file for its secret half
        file: PathBuf,
    },
    /// Check every file and signature in a package, with no node running
    Verify {
        /// The package
        file: PathBuf,
        /// Also fail unless this key, or another that is given, has signed it. Repeatable
        #[arg(long, value_name = "KEY")]
        signer: Vec<NodeId>,
    },
    /// List the packages that workloads and unfinished jobs name
    Ls,
    /// Stop a package everywhere, or all that a key has signed, for good
    #[command(group = clap::ArgGroup::new("what").required(true))]
    Revoke {
        /// The package's id, as `package ls` shows it, or its file
        #[arg(group = "what", value_name = "ID|FILE")]
        package: Option<String>,
        /// Revoke this signer instead
        #[arg(long, group = "what", value_name = "KEY")]
        signer: Option<NodeId>,
    },
    /// List the packages and signers that have been revoked
    Revoked,
}

pub fn pack(args: Pack, dir: impl Fn() -> Result<PathBuf>, out: Output) -> Result<()> {
    // `.` needs a name for the default file, and a mistyped directory must not cause a key to be made.
    let source = args
        .source
        .canonicalize()
        .map_err(|error| Error::new(ErrorCode::InvalidFile, format!("{}: {error}", args.source.display())))?;
    let mut pack =
        args.name.as_deref().into_iter().fold(moorline::Pack::new(&args.source), moorline::Pack::name);
    for entry in &args.entry {
        pack = match entry.split_once('=').filter(|_| !source.join(entry).exists()) {
            Some((platform, path)) => pack.entry_for(platform, path),
            None => pack.entry(entry),
        };
    }
    pack = args.env.into_iter().fold(pack, moorline::Pack::env);
    if args.key.is_empty() {
        pack = pack.sign(&default_key(&dir()?.join("signing.key"))?);
    }
    for file in args.key {
        let hint = |error: Error| {
            Error::new(error.code(), format!("{error}; `moorline package keygen FILE` makes one"))
        };
        pack = pack.sign(&SigningKey::read(file).map_err(hint)?);
    }
    let name =
        args.name.unwrap_or_else(|| source.file_name().unwrap_or_default().to_string_lossy().into_owned());
    let file = args.out.unwrap_or_else(|| format!("{name}.moor").into());
    let _progress = Progress::of("packing");
    show(&pack.write(&file)?, &file, out);
    Ok(())
}

fn default_key(file: &Path) -> Result<SigningKey> {
    if file.exists() {
        return SigningKey::read(file);
    }
    let mut private = std::fs::DirBuilder::new();
    std::os::unix::fs::DirBuilderExt::mode(private.recursive(true), 0o700)
        .create(file.with_file_name(""))
        .map_err(io_error)?;
    SigningKey::create(file)
        .inspect(|_| note(format_args!("made the signing key {}; keep it secret", file.display())))
}

fn show(package: &Package, file: &Path, out: Output) {
    let info = package.info();
    let mut value = json!(package.info());
    value["file"] = json!(file.to_string_lossy());
    let entries: String = info
        .entry_points
        .iter()
        .map(|(platform, path)| format!("\nruns    {} on {platform}", path.escape_debug()))
        .collect();
    let variables: String =
        info.variables.iter().map(|name| format!("\ntakes {}", name.escape_debug())).collect();
    let signers: String = info.signers.iter().map(|signer| format!("\nsigner  {signer}")).collect();
    out.show(&value, || {
        format!(
            "{}: the package `{}` is intact\nid {}{entries}{variables}{signers}",
            file.display(),
            info.name,
            info.id
        )
    });
}

pub async fn run(verb: PackageVerb, plane: impl AsyncFn() -> Result<Plane>, out: Output) -> Result<()> {
    match verb {
        PackageVerb::Keygen { file } => {
            let signer = SigningKey::create(file)?.public();
            out.show(&json!({"signer": signer}), || signer.to_string());
        }
        PackageVerb::Verify { file, signer } => {
            let _progress = Progress::of("verifying");
            let package = Package::open(&file)?;
            if !signer.is_empty() && !package.info().signers.iter().any(|key| signer.contains(key)) {
                return Err(Error::new(
                    ErrorCode::KeyMismatch,
                    format!("{} is intact, but none of those keys has signed it", file.display()),
                ));
            }
            show(&package, &file, out);
        }
        PackageVerb::Ls => {
            let all = plane().await?.packages().await?;
            let row = |info: &PackageInfo| {
                let signers =
                    info.signers.iter().map(NodeId::to_string).reduce(|all, next| all + " " + &next);
                [info.name.clone(), info.id.clone(), or_dash(signers)]
            };
            out.show(&all, || table(["NAME", "ID", "SIGNERS"], all.iter().map(row)));
        }
        PackageVerb::Revoke { signer: Some(signer), .. } => {
            let plane = plane().await?;
            warn_unless_named(&plane, |info| info.signers.contains(&signer)).await?;
            plane.revoke_signer(signer).await?;
            out.done(format_args!("nothing that {signer} has signed will run again"));
        }
        PackageVerb::Revoke { package, .. } => {
            let text = package.unwrap_or_default();
            let is_id = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            let hint = |error: Error| {
                Error::new(error.code(), format!("{error}; give a package's file, or its whole id"))
            };
            let file = (!is_id).then(|| Package::open(&text).map_err(hint)).transpose()?;
            let id = file.as_ref().map_or(text, |package| package.info().id);
            let plane = plane().await?;
            warn_unless_named(&plane, |info| info.id.eq_ignore_ascii_case(&id)).await?;
            match &file {
                Some(package) => plane.revoke_package_file(package).await?,
                None => plane.revoke_package(&id).await?,
            }
            out.done(format_args!("the package {id} will not run again"));
        }
        PackageVerb::Revoked => {
            let all = plane().await?.revocations().await?;
            let packages = all.packages.iter().map(|id| ["package".into(), id.clone()]);
            out.show(&all, || {
                table(
                    ["KIND", "ID"],
                    packages.chain(all.signers.iter().map(|key| ["signer".into(), key.to_string()])),
                )
            });
        }
    }
    Ok(())
}

/// A mistyped id can be revoked as well as any.
async fn warn_unless_named(plane: &Plane, matches: impl Fn(&PackageInfo) -> bool) -> Result<()> {
    if !plane.packages().await?.iter().any(matches) {
        note("warning: `moorline package ls` has no package with that id or signer");
    }
    Ok(())
}
