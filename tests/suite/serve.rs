//! `serve`, as a real Prometheus and promtool see it, and the files in rdmatrace/deploy.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::net::TcpStream;

use rdmatrace_tests::{Cmd, Report, Signal, Suite, Test, cmd, list, on, read_json};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    suite.test("prometheus_agrees_with_two_ledgers", on::CARD, prometheus);
    suite.test("a_slow_scraper_delays_nobody", on::HOST, slow_scrapers);
    suite.test("the_report_is_not_for_other_users", on::HOST, private_report);
    suite.test("the_alert_rules_pass_their_tests", on::HOST, alerts);
}

/// `serve` on a free port of loopback, and its address.
fn serve(t: &Test, options: &str) -> (Cmd, String) {
    let address = format!("127.0.0.1:{}", t.port());
    (cmd!("rdmatrace serve --listen {address} -i 50ms {options}"), address)
}

fn curl(url: &str) -> Cmd {
    cmd!("curl --silent --show-error --fail --noproxy * http://{url}")
}

fn get(t: &Test, url: &str) -> String {
    t.run(&curl(url)).success().stdout
}

/// A sysfs with one active port that has `files` counters.
fn sysfs(t: &Test, files: usize) -> String {
    let (root, port) = (t.path("sys"), t.path("sys/class/infiniband/mlx5_0/ports/1"));
    fs::create_dir_all(format!("{port}/counters")).unwrap();
    fs::write(format!("{port}/state"), "4: ACTIVE\n").unwrap();
    let odd = (0..files).map(|number| format!("odd \"name\\{number}, {}", "x".repeat(200)));
    for file in ["port_xmit_data", "port_rcv_data", "port_xmit_wait", "symbol_error"]
        .map(String::from)
        .into_iter()
        .chain(odd)
    {
        fs::write(format!("{port}/counters/{file}"), "0\n").unwrap();
    }
    root
}

fn prometheus(t: &Test) {
    let [go, config] = ["go", "prometheus.yml"].map(|name| t.path(name));
    let workloads =
        ["--count 3000 --rate 2000 --churn 100", "--count 2000 --rate 2000 --ops send,read --api extended"];
    let ledgers = workloads.map(|_| t.fresh_path("ledger.json"));
    let generator = |at: usize| {
        format!("rdmatrace-gen {} --wait-before-setup {go} --ledger {}", workloads[at], ledgers[at])
    };
    // The shell keeps the run going when the two have exited.
    let script = format!("{} & {} & wait; echo both-ended; read", generator(0), generator(1));
    let (command, address) = serve(t, &format!("--engine probe --per-qp 3 --sysfs-root {}", sysfs(t, 1)));
    let mut tracer = t.launch(command, &Cmd::shell(&script));
    let rules = t.repository_path("rdmatrace/deploy/alerts.yml");
    let scrapes = format!(
        "[{{ job_name: rdma, scrape_interval: 200ms, static_configs: [{{ targets: ['{address}'] }}] }}]"
    );
    fs::write(&config, format!("rule_files: [{rules:?}]\nscrape_configs: {scrapes}\n")).unwrap();
    let (api, data) = (format!("127.0.0.1:{}", t.port()), t.path("data"));
    let _server = t.spawn(&cmd!(
        "prometheus --config.file {config} --storage.tsdb.path {data} --web.listen-address {api}"
    ));
    let try_query = |query: &str| {
        let ended = t
            .run(&curl(&format!("{api}/api/v1/query")).arg("--data-urlencode").arg(format!("query={query}")));
        (ended.status == 0).then(|| list(&ended.stdout.parse::<Value>().unwrap()["data"]["result"]).to_vec())
    };
    let query = |query: &str| try_query(query).unwrap_or_else(|| panic!("Prometheus refuses {query}"));
    let number = |sample: &Value| sample["value"][1].as_str().unwrap().parse::<f64>().unwrap();
    t.wait_for("the first scrape", || try_query("up == 1").is_some_and(|up| !up.is_empty()));

    fs::write(&go, "").unwrap();
    t.wait_for("the generators", || {
        tracer.process.signal(Signal::SIGUSR1);
        Report::parse(&get(t, &format!("{address}/report.json"))).assert_complete();
        tracer.process.output.contain("both-ended")
    });
    for file in ["symbol_error", "port_xmit_wait"] {
        fs::write(t.path(&format!("sys/class/infiniband/mlx5_0/ports/1/counters/{file}")), "7\n").unwrap();
    }
    t.wait_for("the port's errors", || query("rdmatrace_port_events_total == 7").len() == 2);
    for ledger in ledgers.map(read_json) {
        let (pid, ia) = (&ledger["pid"], &ledger["ias"][0]);
        let last = format!("rdmatrace_ia_pd_free_total{{pid=\"{pid}\"}} == {}", ia["counters"]["pd_free"]);
        t.wait_for("a scrape after the teardown", || !query(&last).is_empty());
        let samples = query(&format!("{{pid=\"{pid}\"}}"));
        let found: HashMap<_, _> =
            samples.iter().map(|it| (it["metric"]["__name__"].as_str().unwrap(), number(it))).collect();
        let own = ["qp_create", "qp_destroy", "mr_reg_bytes"].map(|name| ("ia", name, &ia["counters"][name]));
        let traffic = ia["totals"]
            .as_object()
            .unwrap()
            .iter()
            .filter(|(name, _)| name.starts_with("post_") || name.starts_with("recv"));
        for (scope, name, expected) in traffic.map(|(name, value)| ("ep", name.as_str(), value)).chain(own) {
            assert_eq!(
                found.get(&*format!("rdmatrace_{scope}_{name}_total")).copied(),
                expected.as_f64(),
                "{name} of {pid}"
            );
        }
    }
    assert_eq!(query("rdmatrace_qp_info").len(), 3);

    let (page, file) = (get(t, &format!("{address}/metrics")), t.path("metrics"));
    fs::write(&file, &page).unwrap();
    t.run(&Cmd::shell(&format!("promtool check metrics <{file}"))).success();
    let history = query("{__name__=~\"rdmatrace_.*_(total|bucket|count|sum)\"}[1h]");
    assert!(history.len() > 200);
    for series in history {
        let values =
            list(&series["values"]).iter().map(|sample| sample[1].as_str().unwrap().parse::<f64>().unwrap());
        assert!(values.is_sorted(), "a counter fell: {series}");
    }

    let dashboard = read_json(t.repository_path("rdmatrace/deploy/grafana.json"));
    for target in list(&dashboard["panels"]).iter().flat_map(|panel| list(&panel["targets"])) {
        let text =
            target["expr"].as_str().unwrap().replace("$instance", ".*").replace("$__rate_interval", "5m");
        // Packets come from netlink, which the stand-in card lacks, and findings from faults.
        let may_be_empty = text.contains("packets_per_second") || text.contains("rdmatrace_findings");
        assert!(!query(&text).is_empty() || may_be_empty, "nothing for {text}");
    }
    tracer.process.tell("");
    tracer.finish();
}

fn slow_scrapers(t: &Test) {
    // Such a page is more than the kernel buffers for a client that does not read.
    let (command, address) = serve(t, &format!("--sysfs-root {}", sysfs(t, 12_000)));
    let tracer = t.attach(command, &[]);
    let requests = ["", "GET /metr", "GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"];
    let stall = |number: usize| {
        let mut client = TcpStream::connect(&address).unwrap();
        client.write_all(requests[if number < 90 { number % 2 } else { 2 }].as_bytes()).unwrap();
        client
    };
    let _clients: Vec<TcpStream> = (0..95).map(stall).collect();
    let sampled = || {
        let page = get(t, &format!("{address}/metrics"));
        page.lines().find(|line| line.starts_with("rdmatrace_sampled_seconds_total")).unwrap().to_owned()
    };
    let first = sampled();
    t.wait_for("a later sample", || sampled() != first);
    let sockets = || {
        let open = fs::read_dir(format!("/proc/{}/fd", tracer.process.pid())).unwrap().flatten();
        open.filter(|fd| fs::read_link(fd.path()).is_ok_and(|it| it.to_string_lossy().starts_with("socket")))
            .count()
    };
    t.wait_for("the stalled clients to be dropped", || sockets() < 8);
    let busy = t.run(&cmd!("rdmatrace serve --listen {address}"));
    assert!(busy.status == 1 && busy.stderr.contains("--listen"), "{}", busy.stderr);
    tracer.interrupt();
}

fn private_report(t: &Test) {
    for (option, is_public) in [("", false), ("--public-report", true)] {
        let (command, address) = serve(t, option);
        let tracer = t.attach(command, &[]);
        let as_nobody = |page: &str| {
            t.run(
                &cmd!("setpriv --reuid 65534 --regid 65534 --clear-groups")
                    .wrapping(&curl(&format!("{address}/{page}"))),
            )
        };
        Report::parse(&get(t, &format!("{address}/report.json")));
        as_nobody("metrics").success();
        let asked = as_nobody("report.json");
        assert_eq!((asked.status == 0, asked.stderr.contains("403")), (is_public, !is_public));
        tracer.interrupt();
    }
}

fn alerts(t: &Test) {
    t.run(&cmd!("promtool test rules").arg(t.repository_path("rdmatrace/deploy/alerts.test.yml").display()))
        .success();
}
