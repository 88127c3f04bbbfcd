//! A Seed that fronts a device which cannot run Moorline: a sign with a small HTTP interface.
//!
//! `cargo run --example seed` starts a mock sign on loopback, places a message on it, updates the
//! message, stops it, and ends.

use std::net::SocketAddr;
use std::time::Duration;

use moorline::{BoxError, Check, Context, Fence, Node, Runtime, Seed, Tier, Workload};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

/// The adapter. `PUT /FENCE` shows a text, `DELETE /FENCE` clears it, and `GET /` says `FENCE TEXT`.
#[derive(Clone, Copy)]
struct Sign(SocketAddr);

impl Runtime for Sign {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        // Showing the same text again is harmless, so this also adopts a survivor.
        self.request("PUT", ctx.fence(), &ctx.args().join(" ")).await?;
        ctx.set_ready(true);
        ctx.stopped().await;
        Ok(())
    }

    async fn stop(&self, fence: Fence) -> Result<(), BoxError> {
        self.request("DELETE", fence, "").await.map(drop)
    }

    async fn survivors(&self) -> Result<Vec<Fence>, BoxError> {
        let shown = self.request("GET", "", "").await?;
        Ok(shown.split(' ').take(1).filter_map(|fence| fence.parse().ok()).map(Fence::new).collect())
    }
}

impl Sign {
    async fn request(&self, method: &str, path: impl ToString, body: &str) -> Result<String, BoxError> {
        let request = format!(
            "{method} /{} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
            path.to_string(),
            body.len()
        );
        let mut stream = TcpStream::connect(self.0).await?;
        let mut response = String::new();
        stream.write_all(request.as_bytes()).await?;
        tokio::time::timeout(Duration::from_secs(5), stream.take(4096).read_to_string(&mut response))
            .await??;
        match response.split_once("\r\n\r\n") {
            Some((head, body)) if head.starts_with("HTTP/1.0 200") => Ok(body.to_owned()),
            _ => Err(format!("the sign answered `{}`", response.trim()).into()),
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    for shown in demonstrate().await? {
        println!("the sign shows: {shown:?}");
    }
    Ok(())
}

/// Returns what the sign showed after each step.
pub async fn demonstrate() -> Result<Vec<String>, BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let sign = Sign(listener.local_addr()?);
    tokio::spawn(mock_sign(listener));

    // With one slot, an update clears the old message before it shows the new one.
    let seed = Seed::new("lobby-sign", Tier::Paired).runtime("sign", sign).capacity("slots=1");
    let state = tempfile::tempdir()?;
    let node = Node::controller(&state).seed(seed).start().await?;
    let plane = node.plane();
    let mut shown = Vec::new();
    for text in ["Welcome", "Closing soon"] {
        let message = Workload::custom("message", "sign").args([text]).resource("slots", 1);
        plane.apply(message.readiness(Check::reported())).await?.ready().await?;
        shown.push(sign.request("GET", "", "").await?);
    }
    plane.stop("message").await?;
    plane.ready("message").await?;
    shown.push(sign.request("GET", "", "").await?);
    node.stop_all().await?;
    Ok(shown)
}

/// The device. It remembers the highest fence that it has seen, and so refuses a former owner.
async fn mock_sign(listener: TcpListener) -> Result<(), BoxError> {
    let mut highest = 0;
    let mut shown = String::new();
    loop {
        let mut stream = BufReader::new(listener.accept().await?.0);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
        let [method, path, _, _, length] = head.split_whitespace().collect::<Vec<_>>()[..] else { continue };
        let mut text = String::new();
        (&mut stream).take(length.parse()?).read_to_string(&mut text).await?;
        let mut status = "200 OK";
        match (method, path.trim_start_matches('/').parse::<u64>()) {
            ("PUT", Ok(fence)) if fence >= highest => {
                highest = fence;
                shown = format!("{fence} {text}");
            }
            ("DELETE", Ok(fence)) if fence == highest => shown.clear(),
            ("GET" | "DELETE", _) => {}
            _ => status = "409 Conflict",
        }
        stream.write_all(format!("HTTP/1.0 {status}\r\n\r\n{shown}").as_bytes()).await?;
    }
}
