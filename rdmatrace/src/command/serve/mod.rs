//! `rdmatrace serve`: the metrics and the JSON report over HTTP.

mod clients;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Bytes;
use axum::extract::ConnectInfo;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::{OnceCell, watch};

use self::clients::{Client, Deliveries, Entrance};
use super::cli::LiveArgs;
use super::live::{Run, Step};
use crate::analysis::State;
use crate::os::stream::{stderr, stdout};
use crate::output::prometheus::{self, Exporter};
use crate::output::{self, Format, Pattern};
use crate::source::launch::Output;

const MOST_QPS: i64 = 10_000;
const REPORT_IS_PRIVATE: &str = "The report holds addresses and memory keys, so it is for root and the user who started \
    rdmatrace, on its own host. `rdmatrace serve --public-report` gives it to every client.\n";

/// What `serve` takes.
#[derive(Debug, clap::Args)]
pub struct ServeArgs {
    /// The address and port to serve on. Every client can read /metrics
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9879")]
    listen: SocketAddr,
    /// Give /report.json, with its addresses and memory keys, to every client and not only to root and you
    #[arg(long)]
    public_report: bool,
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

#[derive(Clone, Copy, PartialEq)]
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
}

/// What every request shares.
struct Server {
    latest: watch::Receiver<Option<Arc<Snapshot>>>,
    is_report_public: bool,
    deliveries: Deliveries,
}

impl Server {
    async fn serve(self: Arc<Self>, page: Page, Client(connection): Client) -> Result<Response> {
        let connection = connection.context("too many files are open")?;
        let asker = Arc::clone(&connection);
        let is_private = page == Page::Report && !self.is_report_public;
        if is_private && !tokio::task::spawn_blocking(move || asker.is_trusted()).await? {
            return Ok((StatusCode::FORBIDDEN, REPORT_IS_PRIVATE).into_response());
        }
        let snapshot =
            self.latest.clone().wait_for(Option::is_some).await?.clone().context("the run has ended")?;
        let shared = Arc::clone(&snapshot);
        let make = async || tokio::task::spawn_blocking(move || page.make(&shared)).await?;
        let text = snapshot.pages[page as usize].get_or_try_init(make).await?;
        self.deliveries.begin(&connection, text);
        let media_type = match page {
            Page::Metrics => prometheus::MEDIA_TYPE,
            Page::Report => "application/json",
        };
        Ok(([(header::CONTENT_TYPE, media_type), (header::CONNECTION, "close")], text.clone())
            .into_response())
    }

    /// Answers requests until it is dropped.
    async fn answer(self: Arc<Self>, listener: TcpListener) -> io::Result<()> {
        let route = |page: Page| {
            let server = Arc::clone(&self);
            get(async move |ConnectInfo(client): ConnectInfo<Client>| {
                let served = server.serve(page, client).await;
                served.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")))
            })
        };
        let router = Router::new()
            .route("/", get(async || "rdmatrace serves /metrics and /report.json\n"))
            .route("/metrics", route(Page::Metrics))
            .route("/report.json", route(Page::Report));
        axum::serve(Entrance::new(listener), router.into_make_service_with_connect_info::<Client>()).await
    }
}

/// Serves until the run ends.
pub async fn run(args: ServeArgs) -> Result<ExitCode> {
    let listener = TcpListener::bind(args.listen).await.with_context(|| {
        format!("cannot listen on {}; give --listen a free port on this host", args.listen)
    })?;
    let address = listener.local_addr()?;
    let _ = writeln!(stderr(), "rdmatrace: serving http://{address}/metrics and /report.json");
    let mut run = Run::start(&args.live, Output::Shared).await?;
    let (publisher, latest) = watch::channel(None);
    let server = Server { latest, is_report_public: args.public_report, deliveries: Deliveries::default() };
    let server = tokio::spawn(Arc::new(server).answer(listener));
    let mut exporter = Exporter::new(args.per_qp.unwrap_or(0).into());
    let print = |report| output::write(stdout(), &report, Format::Text, &Pattern::default());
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
