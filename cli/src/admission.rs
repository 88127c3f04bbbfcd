//! `invite`, `join-policy`, `join-secret` and `federation`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use moorline::{
    FederationInfo, InvitationInfo, JoinInfo, JoinPolicy, JoinToken, Plane, Result, Tier, parse_lifetime,
    read_bundle,
};
use serde_json::json;

use crate::operators::InviteOperator;
use crate::output::{Output, date, note, or_dash, table};

#[derive(Debug, Subcommand)]
pub enum AdmissionVerb {
    /// Print a token for a host or an operator, or list and revoke invitations
    #[command(args_conflicts_with_subcommands = true)]
    Invite {
        /// The tier that the host gets
        #[arg(long, default_value = "paired")]
        tier: Tier,
        /// How long it can be used for, up to 10y. If this is given, an operator's access ends then too [default: 24h]
        #[arg(long, value_name = "TIME", value_parser = parse_lifetime)]
        expires: Option<Duration>,
        /// How many hosts it lets in
        #[arg(long, value_name = "N", default_value_t = 1)]
        uses: u32,
        /// A name to list it by, which an operator, or a host without --name, also takes
        #[arg(long)]
        name: Option<String>,
        /// Make the host a voting controller, at the tier pinned
        #[arg(long, conflicts_with = "tier")]
        controller: bool,
        #[command(flatten)]
        operator: InviteOperator,
        #[command(subcommand)]
        verb: Option<InviteVerb>,
    },
    /// Show or set which tokens are accepted
    JoinPolicy {
        /// The kinds to accept from now on
        #[arg(value_name = "invitation|secret|both")]
        policy: Option<JoinPolicy>,
    },
    /// Make, show or wipe the shared token for imaging many devices
    #[command(subcommand)]
    JoinSecret(JoinSecretVerb),
    /// Accept another cluster's invitations, or have it accept this one's
    #[command(subcommand)]
    Federation(FederationVerb),
}

#[derive(Debug, Subcommand)]
pub enum InviteVerb {
    /// List the invitations
    Ls,
    /// End an invitation for good. Hosts that it has let in stay
    Revoke {
        /// The invitation, as `moorline invite ls` shows it, or its token
        #[arg(value_name = "ID|NAME|TOKEN")]
        which: String,
    },
    /// Sign invitations with a new key from now on
    Rotate {
        /// How long those of earlier keys still hold; 0s ends them now
        #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_lifetime)]
        grace: Duration,
    },
}

#[derive(Debug, Subcommand)]
pub enum JoinSecretVerb {
    /// Make a join secret in place of any other, and print it
    New {
        /// The tier that its hosts get
        #[arg(long, default_value = "paired")]
        tier: Tier,
    },
    /// Print it again, with the controllers' present addresses
    Show,
    /// Delete it from every controller
    Wipe,
}

#[derive(Debug, Subcommand)]
pub enum FederationVerb {
    /// Print this cluster's trust bundle, which holds no secret
    Export {
        /// What importers call this cluster [default: from its id]
        #[arg(long)]
        name: Option<String>,
    },
    /// Accept the invitations of the cluster in a bundle, replacing any bundle of that name
    Import {
        /// What `moorline federation export` printed in the other cluster
        file: PathBuf,
        /// The highest tier that they give here
        #[arg(long, default_value = "paired")]
        tier: Tier,
    },
    /// Stop accepting a cluster's invitations
    #[command(alias = "rm")]
    Remove {
        /// The cluster, as `moorline federation ls` shows it
        name: String,
    },
    /// List the imported clusters
    Ls,
}

pub async fn run(verb: AdmissionVerb, plane: &Plane, out: Output) -> Result<()> {
    let info = match verb {
        AdmissionVerb::Invite { operator, name, expires, .. } if operator.is_asked() => {
            return operator.run(name, expires, plane, out).await;
        }
        AdmissionVerb::Invite { tier, expires, uses, name, controller, verb: None, .. } => {
            let invite =
                expires.into_iter().fold(plane.invite().tier(tier).uses(uses), moorline::Invite::expires_in);
            let invite = if controller { invite.controller() } else { invite };
            let invitation = name.into_iter().fold(invite, moorline::Invite::name).await?;
            out.show(&invitation, || invitation.token.to_string());
            let id = &invitation.info.id[..8];
            let until = date(invitation.info.expires_ms);
            let grants = if controller { "a controller's seat".into() } else { format!("tier {tier}") };
            note(format_args!(
                "invitation {id}: {grants}, uses {uses}, until {until}. On the other machine, run `moorline host --join TOKEN`"
            ));
            return Ok(());
        }
        AdmissionVerb::Invite { verb: Some(InviteVerb::Ls), .. } => {
            return plane.invitations().await.map(|all| out.show(&all, || invitations(&all)));
        }
        AdmissionVerb::Invite { verb: Some(InviteVerb::Revoke { which }), .. } => {
            let info = plane.revoke_invitation(&which).await?;
            out.show(&info, || invitations(std::slice::from_ref(&info)));
            return Ok(());
        }
        AdmissionVerb::Invite { verb: Some(InviteVerb::Rotate { grace }), .. } => {
            let info = plane.rotate_signing_key(grace).await?;
            note("clusters that have imported this one's bundle must import it again");
            info
        }
        AdmissionVerb::JoinPolicy { policy: Some(policy) } => plane.set_join_policy(policy).await?,
        AdmissionVerb::JoinPolicy { policy: None } => plane.join_info().await?,
        AdmissionVerb::JoinSecret(JoinSecretVerb::New { tier }) => {
            return show_secret(plane.new_join_secret(tier).await?, plane, out).await;
        }
        AdmissionVerb::JoinSecret(JoinSecretVerb::Show) => {
            return show_secret(plane.join_secret().await?, plane, out).await;
        }
        AdmissionVerb::JoinSecret(JoinSecretVerb::Wipe) => plane.wipe_join_secret().await?,
        AdmissionVerb::Federation(verb) => return federation(verb, plane, out).await,
    };
    out.show(&info, || ways_in(&info));
    Ok(())
}

async fn show_secret(token: JoinToken, plane: &Plane, out: Output) -> Result<()> {
    out.show(&json!({"token": token}), || token.to_string());
    if plane.join_info().await?.policy == JoinPolicy::Invitation {
        note("the join policy does not accept it yet; run `moorline join-policy both`");
    }
    Ok(())
}

async fn federation(verb: FederationVerb, plane: &Plane, out: Output) -> Result<()> {
    let all = match verb {
        FederationVerb::Export { name } => {
            let bundle = plane.export_bundle(name.as_deref()).await?;
            out.show_unmarked(&bundle, || format!("{:#}", json!(bundle)));
            return Ok(());
        }
        FederationVerb::Import { file, tier } => plane.import_bundle(read_bundle(file)?, tier).await?,
        FederationVerb::Remove { name } => {
            if plane.federations().await?.iter().all(|one| one.name != name) {
                note(format_args!("no bundle is called `{name}`"));
            }
            plane.remove_bundle(&name).await?
        }
        FederationVerb::Ls => plane.federations().await?,
    };
    let row = |one: &FederationInfo| {
        [one.name.clone(), one.tier.to_string(), one.keys.len().to_string(), one.cluster.clone()]
    };
    out.show(&all, || table(["NAME", "UP TO", "KEYS", "CLUSTER"], all.iter().map(row)));
    Ok(())
}

fn invitations(all: &[InvitationInfo]) -> String {
    let row = |one: &InvitationInfo| {
        let used = format!("{} of {}", one.used, one.uses);
        [
            one.id[..8].into(),
            or_dash(one.name.as_ref()),
            one.tier.to_string(),
            one.state.to_string(),
            used,
            date(one.expires_ms),
            or_dash(one.issuer.as_ref()),
        ]
    };
    table(["ID", "NAME", "TIER", "STATE", "USED", "EXPIRES", "ISSUER"], all.iter().map(row))
}

fn ways_in(info: &JoinInfo) -> String {
    let secret = info.secret_tier.map_or("none".into(), |tier| format!("for the tier {tier}"));
    let keys = info.signing_keys.iter().map(|key| {
        format!(
            "\nsigning key  {}{}",
            key.key,
            key.until_ms.map(|until| format!(", until {}", date(until))).unwrap_or_default()
        )
    });
    format!("policy       {}\njoin secret  {secret}{}", info.policy, keys.collect::<String>())
}
