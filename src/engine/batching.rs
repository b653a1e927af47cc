//! Whether a post goes out at once, or waits for others to fill a batch.
//!
//! The first posts after a poll never wait, so a lone message is not delayed. Later ones go with the next poll.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::Flush;

/// After a poll, this many posts go out at once: enough for the usual data, flag and doorbell.
const EAGER_POSTS: u32 = 4;
/// A program that posted this many requests between its last two polls is streaming, and only its first goes at once.
const STREAMING_POSTS: u32 = 8;
/// With this many requests outstanding the program must poll soon, so every post can wait for that poll's batch.
const DEEP_BACKLOG: u32 = 128;
/// Waiting posts are turned into packets when they weigh as much as a batch holds.
const BATCH_WEIGHT: u32 = 64 * 1024;
/// A request weighs its bytes and this, so that no more than 32 wait.
const REQUEST_WEIGHT: u32 = 2048;

/// Small messages may fill a send queue before they fill a batch. Once they are this share of it they go with the next
/// that is signalled, so that its completion is on its way while the program posts the rest.
const QUEUE_SHARE: u32 = 3;
const FEWEST_IN_SHARE: u32 = 32;

/// What one call has added to a send queue.
#[derive(Clone, Copy, Default)]
pub struct Post {
    pub requests: u32,
    pub bytes: u32,
    /// At least one of them will have a completion.
    pub is_signaled: bool,
}

/// What to do about a post.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Posting {
    Send(Flush),
    Wait,
}

/// What the program has posted of late. Any thread updates it without the engine's lock, and races only blur it.
#[derive(Default)]
pub struct PostHistory {
    /// Since the last poll.
    posts: AtomicU32,
    /// What `posts` came to, the last time that there were any.
    last_burst: AtomicU32,
    waiting_weight: AtomicU32,
    /// What `posts` was when all of them last went out.
    sent: AtomicU32,
}

impl PostHistory {
    /// Books a post. `backlog` tells how many requests its send queue of `depth` holds.
    #[inline]
    pub fn on_post(&self, post: Post, depth: u32, backlog: impl FnOnce() -> u32) -> Posting {
        let Post { requests, bytes, is_signaled } = post;
        let earlier = self.posts.load(Relaxed);
        let posts = earlier.saturating_add(requests);
        self.posts.store(posts, Relaxed);
        let is_eager = match self.last_burst.load(Relaxed) {
            ..STREAMING_POSTS => earlier < EAGER_POSTS,
            burst => earlier == 0 && backlog() < requests + deep_backlog(depth, burst),
        };
        let unsent = posts.wrapping_sub(self.sent.load(Relaxed));
        if is_eager || is_signaled && unsent >= (depth / QUEUE_SHARE).max(FEWEST_IN_SHARE) {
            self.sent.store(posts, Relaxed);
            self.waiting_weight.store(0, Relaxed);
            return Posting::Send(Flush::All);
        }
        let weight =
            self.waiting_weight.load(Relaxed).saturating_add(bytes).saturating_add(requests * REQUEST_WEIGHT);
        self.waiting_weight.store(if weight < BATCH_WEIGHT { weight } else { 0 }, Relaxed);
        if weight < BATCH_WEIGHT { Posting::Wait } else { Posting::Send(Flush::FullBatches) }
    }

    #[inline]
    pub fn on_poll(&self) {
        let posts = self.posts.load(Relaxed);
        if posts != 0 {
            self.last_burst.store(posts, Relaxed);
            self.posts.store(0, Relaxed);
            self.sent.store(0, Relaxed);
            self.waiting_weight.store(0, Relaxed);
        }
    }
}

/// A backlog is also deep if one more `burst` on top of it fills the queue. A send for that burst's first request
/// alone cost `ib_send_bw -s 64` a fifth of its rate.
#[inline]
fn deep_backlog(depth: u32, burst: u32) -> u32 {
    if burst < depth { DEEP_BACKLOG.min(depth - burst) } else { DEEP_BACKLOG }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of `count` posts between two polls do not wait, counted from 1, where every `signaled`th is.
    fn sent(history: &PostHistory, count: u32, bytes: u32, signaled: u32, backlog: u32) -> Vec<(u32, bool)> {
        let outcome = |number: u32| {
            let post = Post { requests: 1, bytes, is_signaled: number.is_multiple_of(signaled) };
            match history.on_post(post, 300, || backlog + number) {
                Posting::Wait => None,
                Posting::Send(flush) => Some((number, flush == Flush::All)),
            }
        };
        let sent = (1..=count).filter_map(outcome).collect();
        history.on_poll();
        sent
    }

    #[test]
    fn the_first_posts_after_a_poll_go_at_once_unless_they_continue_a_stream() {
        let history = PostHistory::default();
        let first_four = [1, 2, 3, 4].map(|number| (number, true));
        assert_eq!(sent(&history, 7, 8, 1, 0), first_four);
        assert_eq!(sent(&history, 8, 8, 1, 0), first_four);
        assert_eq!(sent(&history, 8, 8, 1, DEEP_BACKLOG - 1), [(1, true)]);
        assert_eq!(sent(&history, 1, 8, 1, DEEP_BACKLOG), []);
        assert_eq!(sent(&history, 4, 8, 1, DEEP_BACKLOG), first_four);
    }

    #[test]
    fn a_stream_that_keeps_its_queue_full_sends_no_first_post_alone() {
        let first_goes = |burst, backlog| {
            let history = PostHistory::default();
            sent(&history, burst, 8, 1, 0);
            !sent(&history, 1, 8, 1, backlog).is_empty()
        };
        assert!(first_goes(250, 49) && !first_goes(250, 50));
        // With nothing outstanding it is a lone message, whatever came before.
        assert!([299, 300, 1000].into_iter().all(|burst| first_goes(burst, 0)));
    }

    #[test]
    fn a_stream_goes_by_the_batch_and_whole_with_a_signalled_request() {
        let history = PostHistory::default();
        sent(&history, STREAMING_POSTS, 0, 1, 0);
        assert_eq!(sent(&history, 8, 20_000, 1, 0), [(1, true), (4, false), (7, false)]);
        let whole = |signaled| {
            sent(&history, 250, 0, signaled, 0).into_iter().filter(|sent| sent.1).map(|sent| sent.0)
        };
        assert!(whole(1).eq([1, 101, 201]) && whole(60).eq([1, 120, 240]) && whole(1000).eq([1]));
    }
}
