//! Command lines that were written for perftest.

use crate::pair::{Ending, adverb, measure, udp};

#[test]
fn its_usual_flags_are_taken() {
    let flags =
        "-F -N --report_gbits -x 3 -i 1 -S 0 --tclass=104 --retry_count=5 --iters=20 --size=100 -u 17";
    for command in ["lat", "bw"] {
        let document = measure(command, &udp(), flags);
        assert_eq!(document["results"][0]["messages"], 20);
        assert_eq!([&document["settings"]["qp_timeout"], &document["settings"]["retry_count"]], [17, 5]);
    }
}

#[test]
fn the_others_get_a_tip() {
    let cases = [
        ("bw --out_json", "use --json"),
        ("bw --run_infinitely", "a long -D with --progress"),
        ("bw --rate_limit=10", "no rate limit"),
        ("bw -Ff 2", "--warmup"),
        ("lat -q 4", "only `adverb bw`"),
        ("lat -U", "--samples"),
        ("bw --odp", "no such feature"),
        ("bw -d udp:127.0.0.1 -i 2", "only port 1"),
    ];
    for (arguments, words) in cases {
        let ending = Ending::of(adverb(&format!("{arguments} 127.0.0.1")));
        ending.failed(2, words);
        assert!(!ending.errors.contains("similar"), "{ending:?}");
    }
}
