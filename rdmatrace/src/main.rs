//! The `rdmatrace` command.

use std::io::Write;
use std::process::ExitCode;

use rdmatrace::command::cli::Cli;
use rdmatrace::human::plain;
use rdmatrace::os::stream::{Log, stderr};
use rdmatrace::source::launch::NotStarted;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::from_words(std::env::args_os()).unwrap_or_else(|usage| usage.exit());
    let log = cli.verbose.then(Log::start);
    if let Some(log) = &log {
        let target = env_logger::Target::Pipe(Box::new(log.clone()));
        env_logger::Builder::new().filter_module("rdmatrace", log::LevelFilter::Debug).target(target).init();
    }
    let ended = rdmatrace::command::run(cli).await;
    log.iter().for_each(Log::finish);
    ended.unwrap_or_else(|error| {
        if let Some(usage) = error.downcast_ref::<clap::Error>() {
            usage.exit();
        }
        if rdmatrace::command::has_lost_its_reader(&error) {
            return ExitCode::SUCCESS;
        }
        let _ = stderr().write_all(format!("rdmatrace: {}\n", plain(&format!("{error:#}"))).as_bytes());
        error.downcast_ref::<NotStarted>().map_or(ExitCode::FAILURE, |NotStarted(status)| (*status).into())
    })
}
