//! Runs that succeed.

use serde_json::{Value, json};

use crate::pair::{Ending, Server, address, adverb, measure, shm, signal, udp};

const OPERATIONS: [(&str, u64); 5] =
    [("send", 5000), ("write", 5000), ("read", 5000), ("fetch-add", 8), ("compare-swap", 8)];

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// The SENDs in what `adverb analyze` found.
fn sends(capture: &Value) -> u64 {
    let flows = capture["rdma"]["flows"].as_array().unwrap();
    flows.iter().filter_map(|flow| flow["operations"]["send"].as_u64()).sum()
}

#[test]
fn lat_verifies_every_operation_and_orders_its_percentiles() {
    for device in [udp(), shm()] {
        for (op, size) in OPERATIONS {
            let result =
                &measure("lat", &device, &format!("--op {op} -s {size} -n 40 --verify"))["results"][0];
            assert_eq!((&result["size"], &result["messages"]), (&size.into(), &40.into()));
            assert!(number(&result["verified_bytes"]) >= (40 * size) as f64, "{op} on {device}: {result}");
            let rtt = ["min", "p25", "p50", "p75", "max"].map(|name| number(&result["rtt_ns"][name]));
            assert!(result["rtt_ns"]["p99"].is_null(), "40 samples carry no 99th percentile");
            assert_eq!(result["op"], op);
            assert!(
                rtt[0] > 0.0 && rtt.is_sorted() && number(&result["rtt_ns"]["stddev"]) >= 0.0,
                "{result}"
            );
            assert!((rtt[0]..=rtt[4]).contains(&number(&result["rtt_ns"]["mean"])));
        }
    }
}

#[test]
fn bw_verifies_every_operation_and_counts_only_payload() {
    for device in [udp(), shm()] {
        for (op, size) in OPERATIONS {
            let result =
                &measure("bw", &device, &format!("--op {op} -s {size} -n 333 -t 32 --verify"))["results"][0];
            assert_eq!(result["verified_bytes"], 333 * size, "{op} on {device}");
            let bits = number(&result["gbit_per_s"]) * 1e9 * number(&result["seconds"]);
            assert!((bits / (333 * size * 8) as f64 - 1.0).abs() < 1e-9, "{result}");
            assert!(number(&result["server"]["counters"]["packets_received"]) >= 333.0);
        }
    }
}

#[test]
fn bw_delivers_exactly_what_was_asked_for_whatever_the_queues() {
    let cases = [
        ("-q 3 -b", 600),
        ("-q 3 --srq -r 8", 300),
        ("-q 2 -R", 200),
        ("-t 7 -l 3 -Q 5", 100),
        ("-t 1 -r 1", 100),
        ("-I 200 -m 256", 100),
        ("-e", 100),
        ("--op read -o 1", 100),
        ("--op read --fence", 100),
        ("--op write -b -t 8", 200),
    ];
    for (options, messages) in cases {
        let result = &measure("bw", &udp(), &format!("-s 200 -n 100 --verify {options}"))["results"][0];
        assert_eq!(
            (&result["messages"], &result["verified_bytes"]),
            (&messages.into(), &(messages * 200).into()),
            "{options}"
        );
    }
}

#[test]
fn mixed_sizes_are_verified_and_counted_byte_for_byte() {
    for options in ["", "--op write", "--op read", "-q 2 --srq -I 128"] {
        let result =
            &measure("bw", &udp(), &format!("-s 16-4K -n 500 -t 32 --verify {options}"))["results"][0];
        let (bytes, messages) = (number(&result["verified_bytes"]), number(&result["messages"]));
        assert_eq!(result["size_range"], json!([16, 4096]));
        // The mean of a log-uniform distribution is (b - a) / ln(b / a).
        assert!(
            (bytes / messages / 735.8 - 1.0).abs() < 0.03 && result["size"] == 736,
            "{options}: {result}"
        );
        let bits = number(&result["gbit_per_s"]) * 1e9 * number(&result["seconds"]);
        assert!((bits / (bytes * 8.0) - 1.0).abs() < 1e-9, "{options}: {result}");
    }
    for options in ["", "--op write", "--op read", "-c uc"] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let options = format!("-s 16-4K -n 50 --verify --samples {} {options}", file.path().display());
        assert_eq!(measure("lat", &udp(), &options)["results"][0]["messages"], 50);
        let text = std::fs::read_to_string(file.path()).unwrap();
        let rows = text.strip_prefix("size,start_ns,rtt_ns,sizes\n").unwrap().lines();
        let sizes: Vec<u32> = rows.map(|row| row.split(',').next().unwrap().parse().unwrap()).collect();
        assert!(sizes.iter().min() < Some(&32) && sizes.iter().max() > Some(&2048), "{options}: {sizes:?}");
    }
}

#[test]
fn a_result_names_the_wire_that_its_messages_used() {
    for command in ["lat", "bw"] {
        let [device, memory] = [udp(), shm()];
        let [roce, local] = ["wire=roce", "local=shm"].map(|option| format!("{device},{option}"));
        for (at_server, at_client, wire) in [
            (&device, &device, "channel"),
            (&local, &local, "shm"),
            (&local, &device, "channel"),
            (&roce, &device, "roce"),
            (&memory, &memory, "shm"),
        ] {
            let server = Server::start(&format!("{command} -d {at_server} --json"));
            let client =
                Ending::of(server.client(&format!("{command} -d {at_client} --json -n 5 --warmup 0")));
            for side in [client, server.end()] {
                assert_eq!(side.document()["results"][0]["wire"], wire, "{command} on {at_server}");
            }
        }
    }
}

#[test]
fn shm_connects_by_address() {
    let result = &measure("lat", &shm(), "-R -n 20 --verify")["results"][0];
    assert_eq!((&result["wire"], &result["messages"]), (&"shm".into(), &20.into()));
}

#[test]
fn the_default_device_says_that_it_used_shared_memory() {
    let Some([host, _far]) = test_support::Namespace::pair(1500) else { return };
    for command in ["lat", "bw"] {
        let document = host.run(|| measure(command, "auto", "-n 20"));
        let result = &document["results"][0];
        assert_eq!((&result["name"], &result["wire"]), (&"adverb shm".into(), &"shm".into()));
        assert!(result["mtu"].is_null(), "no interface was used: {result}");
        assert!(number(&result["client"]["counters"]["shm_bytes_sent"]) > 0.0, "{result}");
    }
}

#[test]
fn each_queue_pair_reports_its_own_share() {
    let result = &measure("bw", &udp(), "-s 200 -n 100 -q 3 --qp-counters")["results"][0];
    let shares = result["server"]["qp_counters"].as_array().unwrap();
    let bytes: Vec<_> = shares.iter().map(|counters| number(&counters["bytes_received"])).collect();
    assert!(bytes.len() == 3 && bytes.iter().all(|&bytes| bytes >= 20_000.0), "{result}");
    assert_eq!(bytes.iter().sum::<f64>(), number(&result["server"]["counters"]["bytes_received"]));
}

#[test]
fn unreliable_messages_either_arrive_or_count_as_lost() {
    for (command, options) in
        [("bw", "-c uc"), ("bw", "-c uc --op write"), ("bw", "-c UD --verify"), ("lat", "-c ud --verify")]
    {
        let result = &measure(command, &udp(), &format!("-s 100 -n 50 {options}"))["results"][0];
        assert_eq!(number(&result["messages"]) + number(&result["lost"]), 50.0, "{command} {options}");
    }
}

#[test]
fn each_size_gets_one_result_and_a_timed_run_lasts() {
    let document = measure("bw", &udp(), "-s 0,1,4K -D 0.01");
    let results = document["results"].as_array().unwrap();
    assert_eq!(results.iter().map(|result| number(&result["size"])).collect::<Vec<_>>(), [0.0, 1.0, 4096.0]);
    assert!(results.iter().all(|result| number(&result["seconds"]) >= 0.01));
}

#[test]
fn paced_probes_start_on_schedule_beside_a_load() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let options = format!("-n 20 --rate 1000 --load 4K --samples {}", file.path().display());
    let document = measure("lat", &udp(), &options);
    assert!(number(&document["clock"]["read_ns"]) > 0.0);
    assert!(number(&document["results"][0]["load_gbit_per_s"]) > 0.0);

    let text = std::fs::read_to_string(file.path()).unwrap();
    let rows = text.strip_prefix("size,start_ns,rtt_ns\n").unwrap().lines();
    let rows: Vec<Vec<u64>> =
        rows.map(|row| row.split(',').map(|cell| cell.parse().unwrap()).collect()).collect();
    let offsets: Vec<_> = rows.iter().map(|row| row[1] - rows[0][1]).collect();
    assert_eq!(offsets, (0..20).map(|index| index * 1_000_000).collect::<Vec<_>>());
    assert_eq!(
        rows.iter().map(|row| row[2] as f64).reduce(f64::max),
        document["results"][0]["rtt_ns"]["max"].as_f64()
    );
}

#[test]
fn the_table_says_round_trip_and_the_capture_holds_the_probes() {
    for wire in ["auto", "roce"] {
        let (file, device) = (tempfile::NamedTempFile::new().unwrap(), format!("{},wire={wire}", udp()));
        let path = file.path().display();
        let server = Server::start(&format!("lat -d {device}"));
        let client =
            Ending::of(server.client(&format!("lat -d {device} -n 25 -e --warmup 0 -H --pcap {path}")));
        assert_eq!((client.status, server.end().status), (Some(0), Some(0)), "{client:?}");
        for words in ["µs round trip", "█", "CLOCK_MONOTONIC", "Server counters: "] {
            assert!(client.output.contains(words), "{words:?} is not in {}", client.output);
        }
        let capture = Ending::of(adverb(&format!("analyze {path} --json"))).document();
        assert_eq!((sends(&capture), &capture["warnings"]), (50, &json!([])), "wire={wire}");
    }
}

#[test]
fn a_result_says_which_faults_either_side_caused() {
    let device = udp();
    let server = Server::start(&format!("bw -d {device},delay_us=10"));
    let mut client = server.client("bw --json -s 1000 -n 50 --warmup 0");
    client.env("ADVERB_DEVICE", format!("{device},drop=1,seed=7"));
    let (document, faults) = (Ending::of(client).document(), "client drop=1,seed=7, server delay_us=10");
    assert_eq!(document["results"][0]["faults"], faults);
    assert!(document["notes"][0].as_str().unwrap().contains(faults));
    assert!(server.end().output.contains(&format!("with faults on purpose: {faults}")));
}

#[test]
fn compare_between_hosts_goes_on_past_what_cannot_run() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::start(&format!("compare --serve --listen {} -d verbs:absent", address()));
    let options = "-d udp -d shm -d verbs -D 0.005 --repeats 2 --skip sweeps,tools,streams --json";
    let client = Ending::of(server.client(&format!("compare {options} --out {}", folder.path().display())));
    client.failed(1, "the shm device could not be measured");
    assert_eq!(server.end().status, Some(0));
    assert_eq!(std::fs::read_to_string(folder.path().join("results.json")).unwrap(), client.output);
    assert!(
        std::fs::read_to_string(folder.path().join("report.html")).unwrap().contains("never left this host")
    );

    let document: Value = serde_json::from_str(&client.output).unwrap();
    let named = |list: &str, name: &str| -> Vec<_> {
        document[list].as_array().unwrap().iter().filter(|entry| entry["name"] == name).cloned().collect()
    };
    for (name, results) in [
        ("adverb udp", 7),
        ("adverb udp wire=roce", 6),
        ("adverb udp WRITE", 4),
        ("adverb udp READ", 4),
        ("adverb udp sleeping", 4),
        ("TCP", 6),
        ("TCP spinning", 1),
        ("UDP sleeping", 1),
    ] {
        let found = named("results", name);
        assert_eq!(found.len(), results, "{name}: {}", document["skipped"]);
        assert!(found.iter().all(|result| result["repeats"].as_array().unwrap().len() == 2));
    }
    for (name, wire) in [("adverb udp", "channel"), ("adverb udp wire=roce", "roce")] {
        assert!(named("results", name).iter().all(|result| result["wire"] == wire), "{name}");
    }
    assert_eq!(named("results", "adverb udp READ")[1]["size_range"], json!([64, 8192]));
    assert_eq!([named("skipped", "adverb shm").len(), named("skipped", "adverb verbs").len()], [1, 1]);
    assert_eq!(sends(&document["capture"]), 200, "{}", document["capture"]["verdict"]);
}

#[test]
fn compare_notices_other_load() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::start(&format!("compare --serve --listen {}", address()));
    let options = "-d udp -D 0.005 --repeats 1 --skip bandwidth,sweeps,tools,variants,capture --json";
    let mut load = std::process::Command::new("timeout")
        .args(["60", "sh", "-c", "while :; do :; done"])
        .spawn()
        .unwrap();
    let client = Ending::of(server.client(&format!("compare {options} --out {}", folder.path().display())));
    signal(&load, "KILL");
    load.wait().unwrap();
    let document = client.document();
    assert!(number(&document["client"]["other_load_cores"]) > 0.2, "{}", document["client"]);
    assert!(document["notes"][0].as_str().unwrap().starts_with("Other load kept"));
    assert_eq!(server.end().status, Some(0));
}

#[test]
fn manual_pages_and_completions_cover_the_public_commands() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(Ending::of(adverb(&format!("generate {}", folder.path().display()))).status, Some(0));
    let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(
        read("man/man1/adverb-lat.1").contains("histogram") && read("man/man1/adverb.1").contains("compare")
    );
    for script in [
        "bash-completion/completions/adverb",
        "zsh/site-functions/_adverb",
        "fish/vendor_completions.d/adverb.fish",
    ] {
        assert!(read(script).contains("compare-swap") && !read(script).contains("study-partner"), "{script}");
    }
}

#[test]
fn every_byte_verifies_under_faults_and_the_result_names_them() {
    let device = format!("{},drop=3,reorder=3,seed=1", udp());
    let result = &measure("bw", &device, "--verify -s 64-8K -n 2000")["results"][0];
    assert_eq!(result["faults"], "drop=3,reorder=3,seed=1");
    assert!(result["client"]["counters"]["retransmissions"].as_u64() > Some(0), "{result}");
}
