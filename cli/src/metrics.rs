//! `metrics`, and `--metrics`.

use std::convert::Infallible;
use std::net::SocketAddr;

use hyper::StatusCode;
use moorline::{Plane, Result};
use serde_json::json;
use tokio::net::TcpListener;

use crate::http;
use crate::output::Output;
use crate::process::interruption;

pub async fn run(listen: Option<SocketAddr>, plane: Plane, out: Output) -> Result<()> {
    let Some(listen) = listen else {
        let text = plane.metrics().await?;
        out.show(&json!({"metrics": text}), || text.trim_end().into());
        return Ok(());
    };
    let (listener, listen) = http::bind(listen).await?;
    let mut interrupted = interruption()?;
    out.show(&json!({"listen": listen}), || format!("serving http://{listen}/metrics"));
    tokio::select! {
        never = serve(listener, plane) => match never {},
        () = interrupted() => Ok(()),
    }
}

pub async fn serve(listener: TcpListener, plane: Plane) -> Infallible {
    http::serve(listener, move |request| {
        let plane = plane.clone();
        async move {
            if request.uri.path() != "/metrics" {
                return http::refusal(StatusCode::NOT_FOUND, "the metrics are at /metrics");
            }
            match plane.metrics().await {
                Ok(text) => http::response("text/plain; version=0.0.4; charset=utf-8", text),
                Err(error) => http::refusal(StatusCode::SERVICE_UNAVAILABLE, error),
            }
        }
    })
    .await
}
