//! What is read back is what was written.

use std::os::unix::fs::PermissionsExt;

use rdmatrace::recording::Player;
use tempfile::tempdir;

use super::*;

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

#[test]
fn frames_and_report_are_the_live_ones_across_keyframes() {
    let folder = tempdir().unwrap();
    for (seed, name) in [(1, "a.jsonl"), (2, "b.jsonl.zst"), (3, "c.zst")] {
        let run = Run::eventful(700, seed);
        let files = [run.record(&folder.path().join(name), None)];
        assert!(read(&files).unwrap() == (run.frames.clone(), vec![]), "{name}");
        assert_eq!(json_report(&files, ""), json_of(&run.live(700)));
    }
    let text = fs::read_to_string(folder.path().join("a.jsonl")).unwrap();
    assert!(text.matches(r#""key":true"#).count() > 2 && text.matches("ep_buckets").count() > 600);
}

#[test]
fn rotated_files_stand_alone_and_are_one_run_together() {
    let (folder, run) = (tempdir().unwrap(), Run::eventful(200, 4));
    run.record(&folder.path().join("my.job.jsonl.zst"), Some(Rotation { bytes: 30_000, keep: None }));
    let mut files = files_in(folder.path());
    files.rotate_right(1);
    assert!(files.len() > 3 && files[1].ends_with("my.job.0001.jsonl.zst"), "{files:?}");
    let live = json_of(&run.live(200));
    let twice_and_backwards: Vec<PathBuf> = files.iter().chain(&files).rev().cloned().collect();
    assert_eq!(json_report(&twice_and_backwards, ""), live);
    let joined: Vec<u8> = files.iter().flat_map(|file| fs::read(file).unwrap()).collect();
    assert_eq!(json_report(&saved(folder.path().join("joined"), joined), ""), live);

    let counts = files.chunks(1).map(|alone| read(alone).unwrap().0.len());
    assert_eq!(counts.sum::<usize>(), 200);
    let last = json_report(&files[files.len() - 1..], "");
    assert_eq!(last["processes"], live["processes"]);
    assert_eq!(last["health"]["gaps"][0]["id"], "recording-begins-late");
    files.remove(1);
    assert_eq!(read(&files).unwrap().1, ["recording-gap"]);

    let kept = tempdir().unwrap();
    run.record(&kept.path().join("job"), Some(Rotation { bytes: 1, keep: Some(2) }));
    let files = files_in(kept.path());
    assert_eq!((files.len(), &json_report(&files, "")["processes"]), (2, &live["processes"]));
}

#[test]
fn an_idle_object_costs_nothing_per_frame() {
    let folder = tempdir().unwrap();
    let growth = |qps: u32| {
        let mut busy = Busy::new("node1", qps, 1);
        busy.work();
        let run = Run { frames: (0..500).map(|_| busy.frame()).collect(), origin: busy.origin };
        let text = fs::read_to_string(run.record(&folder.path().join(qps.to_string()), None)).unwrap();
        text.lines().skip(2).map(str::len).sum::<usize>()
    };
    assert_eq!(growth(1), growth(1000));
}

#[test]
fn a_file_is_private_and_is_replaced_only_when_asked_and_begun() {
    let folder = tempdir().unwrap();
    let [path] = saved(folder.path().join("old.jsonl"), "precious");
    let error = Destination::claim(&path, None, false).unwrap_err().to_string();
    assert!(error.contains("old.jsonl") && error.contains("--force"), "{error}");
    drop(Destination::claim(&path, None, true).unwrap());
    drop(Destination::claim(&folder.path().join("new"), None, false).unwrap());
    assert_eq!(
        (files_in(folder.path()).len(), fs::read_to_string(&path).unwrap()),
        (1, "precious".to_owned())
    );

    Writer::begin(Destination::claim(&path, None, true).unwrap(), Origin::default()).unwrap();
    assert!(
        fs::read_to_string(&path).unwrap().starts_with(r#"{"format":"rdmatrace-recording","version":2,"#)
    );
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

    let link = folder.path().join("link");
    std::os::unix::fs::symlink(&path, &link).unwrap();
    assert!(Destination::claim(&link, None, true).unwrap_err().to_string().contains("is a link"));

    saved(folder.path().join("night.0007.jsonl"), "precious");
    let rotation = Some(Rotation { bytes: 1, keep: None });
    let error = Destination::claim(&folder.path().join("night.jsonl"), rotation, false).unwrap_err();
    assert!(error.to_string().contains("night.0007.jsonl"), "{error}");
}

#[test]
fn a_range_is_the_window_between_the_nearest_frames() {
    let (folder, run) = (tempdir().unwrap(), Run::eventful(40, 5));
    let files = [run.record(&folder.path().join("a.zst"), None)];
    let mut live = run.live(10);
    live.reset();
    run.frames[10..25].iter().for_each(|frame| live.step(frame));
    assert_eq!(json_of(&run.live(25).since(&run.live(10))), json_of(&live));
    // The run began at 2027-01-15T08:00:00Z.
    for range in [
        "--from 10 --to 25",
        "--from 9.6 --to 25400ms",
        "--from 2027-01-15T08:00:10Z --to 2027-01-15T08:00:25Z",
    ] {
        assert_eq!(json_report(&files, range), json_of(&live), "{range}");
    }
    assert_eq!(json_report(&files, "--from 0 --to 1h"), json_of(&run.live(40)));
    for range in ["--from 1h", "--to 2020-01-01T00:00:00Z", "--from 10.1 --to 10.2"] {
        assert!(report(&files, range).unwrap_err().contains("no frame between"), "{range}");
    }
    assert!(report(&files, "--from 5 --to 4").unwrap_err().contains("earlier than"));
}

#[test]
fn a_player_has_the_live_state_wherever_it_seeks() {
    let (folder, run) = (tempdir().unwrap(), Run::eventful(700, 6));
    run.record(&folder.path().join("plain"), None);
    run.record(&folder.path().join("rotated.zst"), Some(Rotation { bytes: 200_000, keep: None }));
    let files = files_in(folder.path());
    for files in [&files[..1], &files[1..]] {
        let mut player = Player::new(recording::open(files).unwrap().remove(0)).unwrap();
        for second in [30, 29, 700, 1, 699, 350, 17, 16, 500, 499] {
            player.approach(second * SECOND_NS).unwrap();
            while player.next_ns().is_some_and(|next_ns| next_ns <= second * SECOND_NS) {
                player.step().unwrap();
            }
            assert_eq!(json_of(&player.state), json_of(&run.live(second as usize)), "{second}");
        }
    }
}
