//! `--metrics-addr`: /metrics, /healthz and /readyz.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, anyhow};
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use prometheus::{Registry, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tracing::info;

use super::metrics::with_sglangs_bounds;

/// An address as it was typed, and the socket addresses to try for it, in order.
#[derive(Clone, Debug)]
pub(super) struct ListenAddress {
    typed: String,
    candidates: Vec<SocketAddr>,
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let typed = typed.trim();
        let candidates = if let Ok(port) = typed.parse() {
            vec![(Ipv4Addr::LOCALHOST, port).into()]
        } else if let Some(Ok(port)) = typed.strip_prefix(':').map(str::parse) {
            // The first serves IPv4 too; the second is for a host without IPv6.
            vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
        } else {
            let advice =
                |error| format!("{error}; write it as localhost:9464, [::1]:9464, or :9464 for every interface");
            // One only, IPv4 first: if `localhost` is taken, its other address would hide the clash.
            typed.to_socket_addrs().map_err(advice)?.min().into_iter().collect()
        };
        Ok(Self { typed: typed.to_owned(), candidates })
    }
}

pub(super) struct Page {
    ready: Arc<AtomicBool>,
}

impl Page {
    pub(super) async fn serve(address: &ListenAddress, registry: Registry) -> anyhow::Result<Self> {
        let bound = TcpListener::bind(address.candidates.as_slice()).await.map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => anyhow!(
                "address in use; stop what listens there (`ss -ltnp` names it), or give --metrics-addr another port"
            ),
            _ => anyhow!("{error}; give --metrics-addr an address of this machine, and a port above 1023"),
        });
        let listener = bound.with_context(|| format!("cannot serve metrics on {}", address.typed))?;
        info!("serving http://{}/metrics", listener.local_addr()?);

        let ready = Arc::new(AtomicBool::new(false));
        let (is_ready, registry) = (Arc::clone(&ready), Arc::new(Mutex::new(registry)));
        let routes = Router::new()
            .route("/metrics", get(move || scrape(registry)))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(move || readiness(is_ready)))
            .fallback(async || (StatusCode::NOT_FOUND, "tokenprobe serves /metrics, /healthz and /readyz\n"));
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(Self { ready })
    }

    pub(super) fn set_ready(&self) {
        self.ready.store(true, Ordering::Release);
    }
}

async fn readiness(ready: Arc<AtomicBool>) -> (StatusCode, &'static str) {
    if ready.load(Ordering::Acquire) {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
    }
}

/// One at a time and off the runtime's threads, because instruments may read files or ask a driver.
async fn scrape(registry: Arc<Mutex<Registry>>) -> Response {
    let registry = registry.lock_owned().await;
    match tokio::task::spawn_blocking(move || encode(&registry)).await {
        Ok(Ok(page)) => ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page).into_response(),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "cannot collect the metrics\n").into_response(),
    }
}

fn encode(registry: &Registry) -> prometheus::Result<String> {
    let page = TextEncoder::new().encode_to_string(&registry.gather())?;
    Ok(page.split_inclusive('\n').map(with_sglangs_bounds).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_taken_as_people_type_them() {
        for (typed, first) in [
            (":9464", "[::]:9464"),
            ("9464", "127.0.0.1:9464"),
            ("localhost:9464", "127.0.0.1:9464"),
            (" 0.0.0.0:9464 ", "0.0.0.0:9464"),
            ("[::1]:9464", "[::1]:9464"),
        ] {
            assert_eq!(typed.parse::<ListenAddress>().unwrap().candidates[0].to_string(), first);
        }
        for typed in ["", "localhost", ":99999"] {
            assert!(typed.parse::<ListenAddress>().unwrap_err().contains("write it as localhost:9464"));
        }
    }
}
