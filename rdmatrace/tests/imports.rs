//! Imports run one way: no folder of the tracer is in a circle with its neighbours.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// For each module, the neighbours in its own folder that it or anything below it uses.
type Uses = BTreeMap<PathBuf, BTreeSet<PathBuf>>;

/// The paths in `code` that begin with `crate` or `super`. Of a list in braces, each item is a path.
fn paths(code: &str) -> Vec<Vec<&str>> {
    let is_in_path = |c: char| c.is_alphanumeric() || c == '_' || c == ':';
    let starts = ["crate::", "super::"].into_iter().flat_map(|start| code.match_indices(start));
    let mut paths = Vec::new();
    for (at, _) in starts.filter(|(at, _)| !code[..*at].ends_with(is_in_path)) {
        let (stem, rest) = code[at..].split_at(code[at..].find(|c| !is_in_path(c)).unwrap());
        let items = rest.strip_prefix('{').map_or("", |rest| rest.split_once('}').unwrap().0);
        let words = |item| {
            [stem, str::trim(item)].into_iter().flat_map(|it| it.split("::")).filter(|it| !it.is_empty())
        };
        paths.extend(items.split(',').map(|item| words(item).collect()));
    }
    paths
}

fn read(root: &Path, path: &Path, uses: &mut Uses) {
    if path.file_stem().is_some_and(|name| name == "tests" || name == "fixtures") {
        return;
    } else if path.is_dir() {
        return fs::read_dir(path).unwrap().for_each(|entry| read(root, &entry.unwrap().path(), uses));
    }
    let file = path.strip_prefix(root).unwrap().with_extension("");
    let module = if file.ends_with("mod") { file.parent().unwrap() } else { &file };
    let text = fs::read_to_string(path).unwrap();
    for words in paths(text.split("#[cfg(test)]\nmod tests {").next().unwrap()) {
        let mut used = module.to_owned();
        for word in words {
            match word {
                "crate" => used.clear(),
                "super" => _ = used.pop(),
                name => used.push(name),
            }
        }
        let shared = module.iter().zip(&used).take_while(|(ours, theirs)| ours == theirs).count();
        if shared < module.iter().count().min(used.iter().count()) {
            let [from, to] = [module, &used].map(|path| path.iter().take(shared + 1).collect());
            uses.entry(from).or_default().insert(to);
        }
    }
}

fn reachable<'a>(uses: &'a Uses, from: &Path, seen: &mut BTreeSet<&'a PathBuf>) {
    for next in uses.get(from).into_iter().flatten() {
        if seen.insert(next) {
            reachable(uses, next, seen);
        }
    }
}

#[test]
fn no_folder_is_in_a_circle_of_imports() {
    let (root, mut uses) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Uses::new());
    read(&root, &root, &mut uses);
    assert!(uses[Path::new("source/tracer")].contains(Path::new("source/uprobes")));
    for folder in uses.keys().filter(|module| root.join(module).is_dir()) {
        let mut seen = BTreeSet::new();
        reachable(&uses, folder, &mut seen);
        assert!(!seen.contains(folder), "{folder:?} comes to import itself, through some of {seen:?}");
    }
}
