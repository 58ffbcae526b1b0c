//! The page that Prometheus scrapes.

use std::collections::HashMap;

use rdmatrace::output::prometheus::Exporter;

use super::*;

fn samples(exporter: &Exporter, state: &State) -> HashMap<String, f64> {
    let text = String::from_utf8(exporter.text(state).unwrap()).unwrap();
    let lines: Vec<&str> = text.lines().filter(|line| !line.starts_with('#')).collect();
    let split = lines.iter().map(|line| line.rsplit_once(' ').unwrap());
    let samples: HashMap<_, _> =
        split.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect();
    assert_eq!(samples.len(), lines.len(), "a series is there twice");
    samples
}

#[test]
fn no_counter_falls_through_churn_and_resets() {
    let run = Run::eventful(150, 9);
    let (mut state, mut exporter) = (State::new(run.origin.clone()), Exporter::new(2));
    let mut highest = HashMap::new();
    for (index, frame) in run.frames.iter().enumerate() {
        state.step(frame);
        exporter.step(&state, frame);
        if index % 10 == 0 {
            state.reset();
        }
        let now = samples(&exporter, &state);
        assert_eq!(now.keys().filter(|series| series.starts_with("rdmatrace_qp_info")).count(), 2);
        assert_eq!(now["rdmatrace_qps_omitted"], 2.0);
        for (series, value) in
            now.into_iter().filter(|(series, _)| series.contains("_total{") || series.contains("latency"))
        {
            assert!(
                highest.insert(series.clone(), value).is_none_or(|before| before <= value),
                "{series} fell"
            );
        }
    }
    let labels = r#"{pid="4242",comm="train",device="mlx5_0",ia="2"}"#;
    let writes = json_of(&run.live(150))["processes"][0]["ias"][0]["totals"]["post_write"].as_f64();
    let last = samples(&exporter, &state);
    assert_eq!(last.get(&format!("rdmatrace_ep_post_write_total{labels}")).copied(), writes);
    assert_eq!(last.get(&format!("rdmatrace_ep_flushes_total{labels}")), None, "unknown is not zero");
}

#[test]
fn a_port_is_active_while_it_carries_traffic() {
    for (name, active) in [("ACTIVE", 1.0), ("ACTIVE_DEFER", 1.0), ("ARMED", 0.0)] {
        let (port, mut state) = (Port { state: Some(name.to_owned()), ..Port::default() }, State::default());
        state.step(&Frame { ports: vec![port.into()], ..Frame::default() });
        assert_eq!(
            samples(&Exporter::default(), &state)[r#"rdmatrace_port_active{device="",port="0"}"#],
            active
        );
    }
}

#[test]
fn a_reused_pid_has_new_series_and_the_old_ones_go() {
    let mut busy = Busy::new("node1", 1, 1);
    let (mut state, exporter) = (State::new(busy.origin.clone()), Exporter::default());
    let first = busy.draft.process(4242).unwrap();
    busy.draft.end(0, first);
    let again =
        busy.draft.add_process(Process { pid: Some(4242), comm: "train".to_owned(), ..Process::default() });
    busy.draft.ia(again, "mlx5_0");
    for (seconds, series) in [(1, 2), (300, 1)] {
        (0..seconds).for_each(|_| state.step(&busy.frame()));
        let samples = samples(&exporter, &state);
        assert_eq!(
            samples.keys().filter(|name| name.starts_with("rdmatrace_ep_post_write_total")).count(),
            series
        );
        assert!(!samples.keys().any(|name| name.starts_with("rdmatrace_qp")), "series per QP are opt-in");
    }
}
