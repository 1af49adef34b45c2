//! Data behind holes: what we report (RFC 2018, RFC 2883), and how little of the pool it can hold.

use super::*;

#[test]
fn the_newest_block_is_reported_first_and_blocks_merge() {
    let mut peer = Peer::open();
    assert_eq!(peer.send(". 10:20 ack 0"), ". 0 ack 0 sack 10:20");
    assert_eq!(peer.send(". 50:60 ack 0"), ". 0 ack 0 sack 50:60,10:20");
    assert_eq!(peer.send(". 30:40 ack 0"), ". 0 ack 0 sack 30:40,50:60,10:20");
    assert_eq!(peer.send(". 70:80 ack 0"), ". 0 ack 0 sack 70:80,30:40,50:60");
    assert_eq!(peer.send(". 20:30 ack 0"), ". 0 ack 0 sack 10:40,70:80,50:60");
    assert_eq!(peer.send(". 0:10 ack 0"), ". 0 ack 40 sack 70:80,50:60");
    assert_eq!((peer.send(". 40:90 ack 0").as_str(), peer.read()), (". 0 ack 90", 90));
}

#[test]
fn a_duplicate_is_reported_once() {
    let mut peer = Peer::open();
    peer.send(". 0:100 ack 0");
    assert_eq!(peer.send(". 0:100 ack 0"), ". 0 ack 100 sack 0:100");
    assert_eq!(peer.send(". 50:150 ack 0"), ". 0 ack 150 sack 50:100");
    assert_eq!(peer.send(". 200:300 ack 0 | . 400:500 ack 0"), ". 0 ack 150 sack 400:500,200:300");
    assert_eq!(peer.send(". 220:240 ack 0"), ". 0 ack 150 sack 220:240,200:300,400:500");
    assert_eq!(peer.send(". 150:200 ack 0"), ". 0 ack 300 sack 400:500");
}

#[test]
fn a_report_is_not_crowded_out_by_our_own_data() {
    let mut peer = Peer::open();
    peer.write(11_000);
    assert_eq!(peer.reply(". 10:20 ack 1000"), ". 10000 ack 0 sack 10:20 | . 10000:11000 ack 0");
}

#[test]
fn a_peer_without_sack_gets_three_duplicate_acks_even_from_one_batch() {
    let mut peer = Peer::new(Network::V4).establish(Peer::PLAIN_SYN);
    assert_eq!(peer.send(&segments([0, 2, 3, 4])), [". 0 ack 1000"; 4].join(" | "));
    assert_eq!(peer.send(&segments([5])), ". 0 ack 1000");
    assert_eq!(peer.send(&segments([1])), ". 0 ack 6000");
}

#[test]
fn any_overlapping_pieces_in_any_order_make_the_stream() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut peer = Peer::new(Network { mtu: 9000, ..Network::V4 }).establish(Peer::SYN);
        while peer.read() < 100_000 {
            let start = peer.read() + rng.i64(-3000..20_000);
            let longest = if rng.bool() { 8900 } else { 300 };
            peer.send(&format!(". {start}:{} ack 0", start + rng.i64(1..longest)));
        }
    }
}

#[test]
fn tiny_segments_behind_a_hole_share_frames() {
    let mut peer = Peer::open();
    for start in 1..10_000 {
        peer.send(&format!(". {start}:{} ack 0", start + 1));
    }
    assert_eq!(peer.frames_held(), 3);
    assert_eq!((peer.send(". 0:1 ack 0").as_str(), peer.read()), (". 0 ack 10000", 10_000));
}

#[test]
fn holes_are_bounded_and_a_peer_that_leaves_them_is_dropped() {
    let mut peer = Peer::open();
    for start in (1..1000).step_by(2) {
        peer.send(&format!(". {start}:{} ack 0", start + 1));
    }
    assert_eq!((peer.frames_held(), peer.stack.counters().packets_dropped), (64, 500 - 64));
    for _ in 0..29 {
        assert_eq!(peer.wait(SECOND) + &peer.send(". 1000 ack 0"), "");
    }
    peer.expect_after(SECOND, "R. 0 ack 0");
    assert_eq!((peer.events().as_str(), peer.frames_held()), ("TimedOut", 0));
}

#[test]
fn peers_that_fill_their_windows_behind_a_hole_leave_room_for_others() {
    let mut peer = Peer::new(Network::V4);
    for held in [1024, 1536, 1792] {
        peer.ports.0 += 1;
        peer = peer.establish(Peer::SYN);
        for number in 1..4000 {
            peer.send(&segments([number]));
        }
        assert_eq!(peer.frames_held(), held);
    }
    peer.ports.0 += 1;
    peer = peer.establish(Peer::SYN);
    assert_eq!(peer.send(&segments((0..50).rev())), ". 0 ack 50000");
}

#[test]
fn one_address_leaves_room_for_another_however_many_connections_it_has() {
    let mut peer = Peer::new(Network::V4);
    for _ in 0..14 {
        peer.ports.0 += 1;
        peer = peer.establish(Peer::SYN);
        for number in 1..1100 {
            peer.send(&segments([number]));
        }
    }
    assert_eq!(peer.frames_held(), 1920);
    peer.envelope.from.1 = Network::V4.ip(9);
    peer = peer.establish(Peer::SYN);
    assert_eq!(peer.send(&segments((0..50).rev())), ". 0 ack 50000");
}
