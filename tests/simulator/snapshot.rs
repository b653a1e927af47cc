//! Figures kept beside the tests, so that a change to them is a diff. `ADVERB_UPDATE_SNAPSHOTS=1` writes them.

pub fn check(name: &str, figures: &str) {
    let path = format!("{}/tests/simulator/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    println!("simulated, {name}:\n{figures}");
    if std::env::var_os("ADVERB_UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(&path, figures).unwrap();
    }
    assert_eq!(
        std::fs::read_to_string(&path).unwrap(),
        figures,
        "if that is meant, set ADVERB_UPDATE_SNAPSHOTS=1"
    );
}
