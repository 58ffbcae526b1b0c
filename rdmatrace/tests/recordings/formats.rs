//! The published schemas, and the trace.

use rdmatrace::recording::schema;
use tempfile::tempdir;

use super::*;

#[test]
fn the_published_schemas_are_current() {
    for (name, schema) in [("recording", schema::recording()), ("report", schema::report())] {
        let path = format!("{}/../docs/schema/{name}.json", env!("CARGO_MANIFEST_DIR"));
        let text = serde_json::to_string_pretty(&schema).unwrap() + "\n";
        if std::env::var("INSTA_UPDATE").is_ok_and(|when| when == "always") {
            fs::write(&path, &text).unwrap();
        }
        assert!(
            fs::read_to_string(&path).unwrap() == text,
            "{path} is stale: run `INSTA_UPDATE=always cargo test`"
        );
    }
}

#[test]
fn the_area_under_a_track_is_the_count() {
    let (folder, run) = (tempdir().unwrap(), Run::eventful(30, 8));
    let files = [run.record(&folder.path().join("a"), None)];
    for (range, events) in [("", 30), ("--from 10 --to 20", 10)] {
        let trace: Value =
            serde_json::from_str(&report(&files, &format!("--format perfetto {range}")).unwrap()).unwrap();
        let all = trace["traceEvents"].as_array().unwrap();
        let track: Vec<&Value> = all.iter().filter(|event| event["name"] == "mlx5_0 post_write/s").collect();
        let number = |value: &Value| value.as_f64().unwrap();
        let step = |pair: &[&Value]| {
            number(&pair[0]["args"]["value"]) * (number(&pair[1]["ts"]) - number(&pair[0]["ts"]))
        };
        let whole = json_report(&files, range);
        assert_eq!(
            track.windows(2).map(step).sum::<f64>() / 1e6,
            number(&whole["processes"][0]["ias"][0]["totals"]["post_write"])
        );
        assert_eq!(all.iter().filter(|event| event["cat"] == "event").count(), events);
        let group = all.iter().find(|event| event["ph"] == "M" && event["pid"] == track[0]["pid"]).unwrap();
        assert_eq!(group["args"]["name"], "node1 train (pid 4242)");
    }
    let chosen = report(&files, "--format perfetto --match post_read").unwrap();
    assert!(chosen.contains("post_read_bytes/s") && !chosen.contains("post_write"));
}
