//! `rdmatrace serve`: the metrics and the JSON report over HTTP.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Bytes;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::sync::{OnceCell, watch};

use super::live::{Run, Step};
use crate::analysis::State;
use crate::cli::LiveArgs;
use crate::output::prometheus::{self, Exporter};
use crate::output::{self, Format, Pattern};

/// Beyond this many connections the oldest is closed, so that idle clients cannot use up our descriptors.
const CONNECTIONS: usize = 64;
const MOST_QPS: i64 = 10_000;

/// What `serve` takes.
#[derive(Debug, clap::Args)]
pub struct ServeArgs {
    /// The address and port to serve on. There is no authentication
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9879")]
    listen: SocketAddr,
    /// Also give up to N QPs series of their own, about 40 each [default N: 100]
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "100")]
    #[arg(value_parser = clap::value_parser!(u16).range(..=MOST_QPS))]
    per_qp: Option<u16>,
    #[command(flatten)]
    live: LiveArgs,
}

/// The run at one frame. Each page is made once, when it is first asked for.
#[derive(Default)]
struct Snapshot {
    state: State,
    exporter: Exporter,
    pages: [OnceCell<Bytes>; 2],
}

#[derive(Clone, Copy)]
enum Page {
    Metrics,
    Report,
}

impl Page {
    fn make(self, Snapshot { state, exporter, .. }: &Snapshot) -> Result<Bytes> {
        let mut text = Vec::new();
        match self {
            Self::Metrics => text = exporter.text(state)?,
            Self::Report => output::json::write(&mut text, &state.report())?,
        }
        Ok(text.into())
    }

    async fn serve(self, mut latest: watch::Receiver<Option<Arc<Snapshot>>>) -> Response {
        let Some(snapshot) = latest.wait_for(Option::is_some).await.ok().and_then(|it| it.clone()) else {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        };
        let shared = Arc::clone(&snapshot);
        let make = async || tokio::task::spawn_blocking(move || self.make(&shared)).await?;
        let media_type = match self {
            Self::Metrics => prometheus::MEDIA_TYPE,
            Self::Report => "application/json",
        };
        match snapshot.pages[self as usize].get_or_try_init(make).await {
            Ok(page) => ([(header::CONTENT_TYPE, media_type)], page.clone()).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")).into_response(),
        }
    }
}

/// Answers requests until it is dropped.
async fn answer(listener: TcpListener, latest: watch::Receiver<Option<Arc<Snapshot>>>) -> io::Result<()> {
    let route = |page: Page| {
        let latest = latest.clone();
        get(move || page.serve(latest))
    };
    let router = Router::new()
        .route("/", get(async || "rdmatrace serves /metrics and /report.json\n"))
        .route("/metrics", route(Page::Metrics))
        .route("/report.json", route(Page::Report));
    let mut recent: VecDeque<TcpStream> = VecDeque::new();
    let listener = listener.tap_io(move |connection| {
        recent.extend(connection.as_fd().try_clone_to_owned().map(TcpStream::from));
        if recent.len() > CONNECTIONS {
            let _ = recent.pop_front().map(|oldest| oldest.shutdown(Shutdown::Both));
        }
    });
    axum::serve(listener, router).await
}

/// Serves until the run ends.
pub async fn run(args: ServeArgs) -> Result<ExitCode> {
    let listener = TcpListener::bind(args.listen).await.with_context(|| {
        format!("cannot listen on {}; give --listen a free port on this host", args.listen)
    })?;
    let address = listener.local_addr()?;
    let _ = writeln!(io::stderr(), "rdmatrace: serving http://{address}/metrics and /report.json");
    let mut run = Run::start(&args.live, None).await?;
    let (publisher, latest) = watch::channel(None);
    let server = tokio::spawn(answer(listener, latest));
    let mut exporter = Exporter::new(args.per_qp.unwrap_or(0).into());
    let print = |report| output::write(io::stdout(), &report, Format::Text, &Pattern::default());
    while let Some(step) = run.next().await {
        match step {
            Step::Frame(frame) => exporter.step(&run.state, &frame),
            Step::WindowAsked => {
                // A service goes on serving when nobody reads its output.
                let _ = print(run.state.report());
                run.state.reset();
            }
        }
        let snapshot =
            Snapshot { state: run.state.clone(), exporter: exporter.clone(), ..Snapshot::default() };
        publisher.send_replace(Some(Arc::new(snapshot)));
    }
    server.abort();
    let ending = run.finish().await?;
    ending.mention_running_command();
    let _ = print(ending.report);
    Ok(ending.status)
}
