//! Files that are cut, edited, foreign, older, newer or garbage.

use rdmatrace::output::perfetto::Trace;
use rdmatrace::output::prometheus::Exporter;
use rdmatrace::output::{self, Format, Pattern};
use serde_json::json;
use tempfile::tempdir;

use super::*;
use crate::busy::Random;

fn lines_of(run: &Run) -> Vec<Value> {
    let folder = tempdir().unwrap();
    let text = fs::read_to_string(run.record(&folder.path().join("whole"), None)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn text_of(lines: &[Value]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}

#[test]
fn a_file_cut_anywhere_keeps_every_earlier_frame() {
    let (folder, run) = (tempdir().unwrap(), Run::eventful(12, 1));
    for name in ["a.jsonl", "a.zst"] {
        let path = folder.path().join(name);
        let mut writer =
            Writer::begin(Destination::claim(&path, None, false).unwrap(), run.origin.clone()).unwrap();
        let write =
            |frame| writer.write(frame).map(|()| fs::metadata(&path).unwrap().len() as usize).unwrap();
        let ends: Vec<usize> = run.frames[..11].iter().map(write).collect();
        let whole = fs::read(&path).unwrap();
        for length in (ends[0]..whole.len()).step_by(97).chain(ends.clone()) {
            let (frames, gaps) = read(&saved(folder.path().join("cut"), &whole[..length])).unwrap();
            let written = ends.partition_point(|end| *end <= length);
            assert!(frames.len() >= written && frames == run.frames[..frames.len()], "{name} at {length}");
            assert_eq!(gaps, ["recording-unfinished"]);
        }
    }
}

#[test]
fn a_bad_or_missing_line_costs_only_its_own_frame_and_the_rest_are_lower_bounds_until_a_keyframe() {
    let (folder, run) = (tempdir().unwrap(), Run::eventful(400, 2));
    let live = json_of(&run.live(400));
    for (line, gaps) in
        [("{\"seq\":oops}", &["recording-damaged", "recording-gap"][..]), ("", &["recording-gap"])]
    {
        let lines = lines_of(&run);
        let files = saved(
            folder.path().join("a"),
            [&text_of(&lines[..5]), line, "\n", &text_of(&lines[6..])].concat(),
        );
        let (frames, found) = read(&files).unwrap();
        assert_eq!((frames.len(), found), (399, gaps.iter().map(|gap| gap.to_string()).collect()));
        let (whole, early) = (json_report(&files, ""), json_report(&files, "--to 10s"));
        assert_eq!((&whole["processes"], &whole["health"]["complete"]), (&live["processes"], &json!(false)));
        let sent = |ia: &Value, key: &str| ia[key]["post_write_bytes"].as_u64();
        let (ia, intact) = (
            &early["processes"][0]["ias"][0],
            json_report(&[run.record(&folder.path().join(gaps[0]), None)], "--to 10s"),
        );
        let truth = sent(&intact["processes"][0]["ias"][0], "totals").unwrap();
        assert_eq!(sent(ia, "totals"), None);
        assert!((truth * 3 / 4..truth).contains(&sent(ia, "at_least").unwrap()));
    }
}

#[test]
fn damage_to_a_compressed_file_keeps_the_frames_before_it_and_from_the_next_keyframe_on() {
    let (folder, run) = (tempdir().unwrap(), Run::eventful(400, 2));
    let path = folder.path().join("a.zst");
    let mut writer =
        Writer::begin(Destination::claim(&path, None, false).unwrap(), run.origin.clone()).unwrap();
    let write = |frame| writer.write(frame).map(|()| fs::metadata(&path).unwrap().len() as usize).unwrap();
    let ends: Vec<usize> = run.frames.iter().map(write).collect();
    let whole = fs::read(&path).unwrap();
    for intact in [3, 7, 20] {
        let torn = [&whole[..ends[intact - 1]], &[0xff; 4096]].concat();
        assert_eq!(read(&saved(folder.path().join("torn"), torn)).unwrap().0, run.frames[..intact]);

        let mut flipped = whole.clone();
        flipped[ends[intact - 1] + 1] ^= 0x40;
        let files = saved(folder.path().join("flipped"), flipped);
        assert_eq!(read(&files).unwrap().0[..intact], run.frames[..intact]);
        let report = json_report(&files, "");
        assert_eq!(
            (&report["processes"], &report["health"]["complete"]),
            (&json_of(&run.live(400))["processes"], &json!(false))
        );
    }
}

#[test]
fn what_editors_add_is_harmless() {
    let (folder, run) = (tempdir().unwrap(), Run::eventful(20, 3));
    let text = text_of(&lines_of(&run));
    let edited = format!("\u{feff}\r\n{}", text.replace('\n', " \r\n\r\n"));
    for text in [&edited, text.trim_end()] {
        assert!(read(&saved(folder.path().join("a"), text)).unwrap() == (run.frames.clone(), vec![]));
    }
}

#[test]
fn what_is_not_ours_is_refused_by_name() {
    let folder = tempdir().unwrap();
    let header = &lines_of(&Run::eventful(1, 1))[0];
    let cases = [
        (String::new(), "is empty"),
        ("time,bytes\n1,2\n".to_owned(), "not an rdmatrace recording"),
        ("{\"format\":\"rdmatrace-report\",\"version\":1}\n".to_owned(), "not an rdmatrace recording"),
        ("{\"format\":\"rdmatrace-recording\",\"version\":3}\n".to_owned(), "version 3"),
        (format!("{header}\n"), "no whole frame"),
    ];
    for (text, why) in cases {
        let error = report(&saved(folder.path().join("odd.jsonl"), text), "").unwrap_err();
        assert!(error.contains("odd.jsonl") && error.contains(why), "{error}");
    }
    assert!(report(&["/dev/zero".into()], "").unwrap_err().contains("not an rdmatrace recording"));
}

#[test]
fn a_counter_that_the_recorder_lacked_is_unknown_and_additions_are_passed_over() {
    let (folder, run) = (tempdir().unwrap(), Run::eventful(5, 4));
    let mut lines = lines_of(&run);
    lines[0]["catalogue"].as_array_mut().unwrap().retain(|row| row["name"] != "post_cmp_swap");
    lines[0]["news"] = json!([1]);
    lines[1]["activity"][0]["news"] = json!({});
    lines[1]["activity"][0]["counters"]["post_teleport"] = json!(7);
    lines[2]["ep_gains"]["post_teleport"] = lines[2]["ep_gains"]["id"].clone();
    lines[2]["events"][0]["kind"] = json!("teleported");
    lines[2]["wormholes"] = json!([{ "id": 1 }]);
    let (found, live) =
        (json_report(&saved(folder.path().join("a"), text_of(&lines)), ""), json_of(&run.live(5)));
    let mut expected = live["processes"][0]["ias"][0]["totals"].clone();
    assert_eq!(expected["post_cmp_swap"].take(), 0);
    assert_eq!(found["processes"][0]["ias"][0]["totals"], expected);
    assert_eq!((&found["events"][1]["kind"], &found["health"]), (&json!("unknown"), &live["health"]));
}

/// Changes one value somewhere in `value`, mostly for another of its type so that the line still parses.
fn mutate(value: &mut Value, random: &mut Random) {
    let pick = random.below(1 << 20) as usize;
    match value {
        _ if random.below(40) == 0 => {
            *value = [json!(null), json!([]), json!({}), json!(-1)][pick % 4].clone()
        }
        Value::Array(items) if !items.is_empty() => {
            let at = pick % items.len();
            match random.below(12) {
                0 => items.push(items[at].clone()),
                1 => drop(items.remove(at)),
                _ => mutate(&mut items[at], random),
            }
        }
        Value::Object(fields) if !fields.is_empty() => {
            let at = pick % fields.len();
            mutate(fields.values_mut().nth(at).unwrap(), random);
        }
        Value::String(text) => {
            *text = ["", "\u{1b}[2J\n", "//////////////A   ", "g g g g", "+P+P +P +P +P"][pick % 5].into()
        }
        Value::Bool(flag) => *flag ^= true,
        _ => *value = json!([0, 1, 3, 255, u32::MAX.into(), u64::MAX / 2, u64::MAX][pick % 7]),
    }
}

/// Takes whatever can be read through analysis and every writer, and tells how many frames that was.
fn digest(files: &[PathBuf]) -> usize {
    let (all, mut count) = (Pattern::default(), 0);
    for mut reader in recording::open(files).unwrap_or_default() {
        let (mut state, mut exporter) = (State::new(reader.origin.clone()), Exporter::new(3));
        let mut trace = Trace::begin(std::io::sink(), &all, 0).unwrap();
        while let Ok(Some(frame)) = reader.frame() {
            state.step(&frame);
            exporter.step(&state, &frame);
            trace.frame(&state, &frame).unwrap();
            count += 1;
            if count == 2 {
                state.reset();
            }
        }
        trace.end_run(&state).unwrap();
        exporter.text(&state).unwrap();
        for report in [state.report(), rdmatrace::analysis::fleet::join(vec![state.report(), state.report()])]
        {
            for format in [Format::Text, Format::Json, Format::Dapl, Format::Csv] {
                output::write(std::io::sink(), &report, format, &all).unwrap();
            }
        }
    }
    count
}

#[test]
fn garbage_never_panics() {
    let (folder, random) = (tempdir().unwrap(), &mut Random(7));
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(400, |rounds| rounds.parse().unwrap());
    let runs = [1, 2, 3].map(|seed| lines_of(&Run::eventful(6, seed)));
    let mut frames = 0;
    for round in 0..rounds {
        let mut lines = runs[round % runs.len()].clone();
        for _ in 0..=random.below(12) {
            let at = random.below(lines.len() as u64) as usize;
            mutate(&mut lines[at], random);
        }
        let mut bytes = text_of(&lines).into_bytes();
        if round % 4 == 0 {
            bytes = zstd::encode_all(&bytes[..], 1).unwrap();
        }
        if round % 3 == 0 {
            let at = random.below(bytes.len() as u64) as usize;
            bytes[at] = random.below(256) as u8;
        }
        frames += digest(&saved(folder.path().join("garbage"), bytes));
    }
    assert!(frames > rounds, "only {frames} frames got as far as analysis");
}

#[test]
fn a_file_that_unpacks_without_end_is_refused_and_a_line_beyond_the_limits_is_passed_over() {
    let (folder, lines) = (tempdir().unwrap(), lines_of(&Run::eventful(3, 1)));
    let start = zstd::encode_all(text_of(&lines[..3]).as_bytes(), 1).unwrap();
    for filler in *b"[\n" {
        let more = zstd::encode_all(&vec![filler; 16 << 20][..], 1).unwrap().repeat(4096);
        let error = read(&saved(folder.path().join("64GiB"), [&start[..], &more].concat())).unwrap_err();
        assert!(error.to_string().contains("1000 times its size"), "{error}");
    }
    let huge = format!(r#"{{"seq":2,"activity":[{}{{}}]}}"#, r#"{"id":6},"#.repeat(3 << 20));
    let files =
        saved(folder.path().join("huge"), [text_of(&lines[..3]), huge + "\n", text_of(&lines[3..])].concat());
    let (frames, gaps) = read(&files).unwrap();
    assert_eq!((frames.len(), gaps), (3, vec!["recording-damaged".to_owned()]));
}
