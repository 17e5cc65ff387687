//! One GET on a connection of its own. There is no client around it to look up a name, use a proxy or follow a redirect.

use std::time::Duration;

use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper::header::{ACCEPT, CONNECTION, CONTENT_TYPE, HOST, USER_AGENT};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::listener::Listener;
use super::server::{Failure, Trouble};

/// For all of it, from connecting to the last byte.
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// vLLM's page has about 60 KiB for each engine.
const SIZE_LIMIT: usize = 8 << 20;

/// Leaves the calling thread in the server's network namespace.
pub(super) fn fetch(listener: &Listener, path: &str) -> Result<String, Failure> {
    listener.enter_namespace().map_err(|error| {
        Trouble::Unreachable.because(format!("is in another network namespace ({error}); run with CAP_SYS_ADMIN"))
    })?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(unreachable)?;
    let page = runtime.block_on(async { tokio::time::timeout(TIME_LIMIT, get(listener, path)).await });
    page.map_err(|_| Trouble::TimedOut.because(format!("took more than {} s", TIME_LIMIT.as_secs())))?
}

async fn get(listener: &Listener, path: &str) -> Result<String, Failure> {
    let stream = TcpStream::connect(listener.addresses.as_slice()).await.map_err(unreachable)?;
    let request = Request::get(path)
        .header(HOST, stream.peer_addr().map_err(unreachable)?.to_string())
        .header(USER_AGENT, concat!("tokenprobe/", env!("CARGO_PKG_VERSION")))
        .header(ACCEPT, "text/plain")
        .header(CONNECTION, "close")
        .body(Empty::<Bytes>::new())
        .map_err(unreachable)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(unreachable)?;
    tokio::spawn(connection);
    let response = sender.send_request(request).await.map_err(|error| match error.is_parse() {
        true => Trouble::NoPage.because("is not served in plain HTTP"),
        false => unreachable(error),
    })?;

    let status = response.status();
    if status != StatusCode::OK {
        // llama-server answers 503 while it loads its model, and 501 without `--metrics`.
        let may_pass = status == StatusCode::TOO_MANY_REQUESTS
            || (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED);
        return Err(if may_pass { Trouble::Unreachable } else { Trouble::NoPage }.because(format!("answered {status}")));
    }
    let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).map(str::to_ascii_lowercase);
    // TensorRT-LLM's /metrics is JSON, and hands each record out only once, so it must not be polled.
    if kind.is_some_and(|kind| kind.contains("json") || kind.contains("html")) {
        return Err(Trouble::NoPage.because("is not in Prometheus's format"));
    }
    match Limited::new(response.into_body(), SIZE_LIMIT).collect().await {
        Ok(body) => Ok(String::from_utf8_lossy(&body.to_bytes()).into_owned()),
        Err(error) if error.is::<LengthLimitError>() => {
            Err(Trouble::TooLarge.because(format!("is larger than {} MiB", SIZE_LIMIT >> 20)))
        }
        Err(error) => Err(unreachable(error)),
    }
}

fn unreachable(error: impl std::fmt::Display) -> Failure {
    Trouble::Unreachable.because(format!("could not be read: {error}"))
}
