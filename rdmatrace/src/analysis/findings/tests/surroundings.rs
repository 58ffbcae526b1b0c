//! Ports, rails, what cannot be seen, and our own totals.

use super::*;
use crate::fixtures::PORT;

fn gains(file: &str, gain: u64) -> Lab {
    let mut lab = Lab::new(1);
    lab.run.port_counter(file, Some(gain), Reading::Ok);
    lab.pass(SECOND_NS);
    lab
}

#[test]
fn port_counters_are_told_apart_by_their_meaning() {
    gains("symbol_error", 1).finds("link-errors", &["warning", "symbol_error rose by 1", "cable"]);
    gains("link_downed", 1).finds("link-down", &["error", "up again"]);
    gains("np_cnp_sent", 1000).finds("congestion", &["np_cnp_sent=1000"]);
    for (file, gain) in
        [("np_cnp_sent", 999), ("port_xmit_wait", 50_000), ("packet_seq_err", 5), ("unheard_of", 9)]
    {
        gains(file, gain).quiet();
    }
}

#[test]
fn congestion_is_a_rate_whatever_the_interval() {
    let notices = |per_s: u64, interval_ms: u64| {
        let mut lab = Lab::new(1);
        for frame in 1..=5000 / interval_ms {
            lab.run.port_counter("np_cnp_sent", Some(frame * interval_ms * per_s / 1000), Reading::Ok);
            lab.pass(interval_ms * MS);
        }
        lab
    };
    for interval_ms in [10, 100, 1000, 5000] {
        notices(1200, interval_ms).finds("congestion", &[]);
        notices(900, interval_ms).quiet();
    }
}

#[test]
fn trouble_that_comes_back_after_a_quiet_minute_arises_anew() {
    let mut lab = gains("symbol_error", 1);
    for (gain, after_s, phrases) in
        [(2, 60, &["at 2.000 s"][..]), (3, 61, &["at 123.000 s", "rose by 3", "times=2", "first_s=2.0"])]
    {
        lab.run.port_counter("symbol_error", Some(gain), Reading::Ok);
        lab.pass(after_s * SECOND_NS).finds("link-errors", phrases);
    }

    let mut lab = Lab::new(1);
    for (from, to, at) in
        [("ACTIVE", "DOWN", "at 1.000"), ("DOWN", "ACTIVE", "at 1.000"), ("ACTIVE", "DOWN", "at 201.000")]
    {
        edit(&mut lab.run.world.ports, PORT).unwrap().state = Some(to.to_owned());
        lab.event(PORT, EventKind::PortState { from: Some(from.to_owned()), to: to.to_owned() });
        lab.pass(100 * SECOND_NS).finds("link-down", &[at]);
    }
}

#[test]
fn a_link_that_goes_down_is_the_targets_trouble_only_on_their_device() {
    let change = |device: &str, from: &str, to: &str| {
        let mut lab = Lab::new(1);
        let port = edit(&mut lab.run.world.ports, PORT).unwrap();
        (port.device, port.state) = (device.to_owned(), Some(to.to_owned()));
        lab.event(PORT, EventKind::PortState { from: Some(from.to_owned()), to: to.to_owned() }).pass(MS);
        lab
    };
    change("mlx5_0", "ACTIVE", "DOWN").finds("link-down", &["error", "is DOWN"]);
    change("mlx5_9", "ACTIVE", "DOWN").finds("link-down", &["info", "No traced process"]);
    change("mlx5_0", "INIT", "ACTIVE").quiet();
    change("mlx5_0", "ACTIVE", PORT_MOVED).quiet();
    let moved = EventKind::PortState { from: Some(PORT_REMOVED.to_owned()), to: PORT_MOVED.to_owned() };
    change("mlx5_0", "ACTIVE", PORT_REMOVED)
        .finds("link-down", &["gone"])
        .event(PORT, moved)
        .pass(MS)
        .quiet();
}

#[test]
fn rails_are_compared_only_with_their_like() {
    let rails = |rate| {
        let mut lab = Lab::new(2);
        let (ia, port) = (Id(60), Id(61));
        let (world, device) = (&mut lab.run.world, "mlx5_1".to_owned());
        world.ias.insert(ia, Arc::new(Ia { id: ia, device: device.clone(), ..(*world.ias[&IA]).clone() }));
        world.ports.insert(
            port,
            Arc::new(Port { id: port, device, rate_bits_per_s: Some(rate), ..(*world.ports[&PORT]).clone() }),
        );
        lab.ep(1).ia = ia;
        lab
    };
    let work = |mut lab: Lab, share, seconds| {
        lab.pass(SECOND_NS).repeat(seconds, |lab| {
            [(0, 100), (1, share)].into_iter().for_each(|(index, count)| lab.run.write(index, count, 1000))
        });
        lab
    };
    let load = |share, rate, seconds| work(rails(rate), share, seconds);
    const SAME: u64 = 100_000_000_000;
    load(49, SAME, 10).finds("rail-imbalance", &["mlx5_1_bytes=2007040", "mlx5_0_bytes=4096000"]);
    [load(49, SAME, 9), load(50, SAME, 20), load(0, SAME, 20), load(10, SAME / 4, 20)]
        .iter_mut()
        .for_each(|lab| _ = lab.quiet());

    for (is_one_job, comm) in [(true, None), (false, Some("backup"))] {
        let mut lab = rails(SAME);
        let first = lab.process().clone();
        let comm = comm.map_or(first.comm.clone(), str::to_owned);
        lab.run.world.processes.insert(Id(62), Arc::new(Process { id: Id(62), pid: Some(1), comm, ..first }));
        edit(&mut lab.run.world.ias, Id(60)).unwrap().process = Id(62);
        assert_eq!(work(lab, 10, 20).live.findings().len(), usize::from(is_one_job));
    }

    let mut opened = rails(SAME);
    (0..2).for_each(|index| opened.run.activity(index).counters = Values::UNKNOWN);
    opened.run.world.ias.values_mut().for_each(|ia| Arc::make_mut(ia).folded = Values::UNKNOWN);
    for second in 1..20 {
        for (port, rate) in [(PORT, 1 << 30), (Id(61), 1 << 24)] {
            edit(&mut opened.run.world.ports, port).unwrap().tx_bytes = Some(second * rate);
        }
        opened.pass(SECOND_NS).quiet();
    }
}

#[test]
fn a_target_without_a_device_is_told_why_until_it_opens_one() {
    let mut lab = Lab::of(Fixture::empty());
    lab.process().surroundings = Some(ProcessEnv::default());
    lab.pass(SECOND_NS).quiet().pass(SECOND_NS).finds("no-rdma", &["info", "no /dev/infiniband"]);
    lab.run.world.ias = Fixture::new(0).world.ias;
    lab.exit().quiet();
    Lab::of(Fixture::empty()).pass(MS).exit().finds("no-rdma", &["cannot tell"]);
}

#[test]
fn traffic_without_a_verbs_call_is_said_to_be_unseen() {
    let mut lab = Lab::new(1);
    lab.process().surroundings =
        Some(ProcessEnv { bypass_libraries: vec!["libuct_ib.so.0".to_owned()], ..Default::default() });
    lab.run.write(0, 5, 1000);
    lab.run.activity(0).packets = Some(Packets { tx: Some(500), rx: Some(500), ..Packets::default() });
    lab.pass(MS).quiet().ep(0).visible = false;
    lab.run.activity(0).counters = Values::UNKNOWN;
    lab.pass(MS).finds("not-visible", &["info", "UCX_TLS=rc_v"]);

    let mut target = Lab::new(1);
    target.run.activity(0).packets = Some(Packets { rx: Some(500), ..Packets::default() });
    target.pass(MS).finds("not-visible", &["Peers read or write"]);
}

#[test]
fn totals_must_add_up_once_they_stand_still() {
    let receive = |lab: &mut Lab| {
        [EpCounter::RecvCompletions, EpCounter::Recv]
            .into_iter()
            .for_each(|it| lab.run.activity(0).counters.add(it, 50));
    };
    Lab::new(1)
        .repeat(30, receive)
        .frame(0, false)
        .quiet()
        .repeat(10, |_| {})
        .finds("accounting", &["check=receives"]);
    Lab::new(1).repeat(1, receive).exit().finds("accounting", &["warning"]);
}
