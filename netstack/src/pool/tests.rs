use super::*;

fn pool(frames: usize) -> Pool {
    Pool::new(Region::anonymous(frames, 1 << 32).unwrap().share(frames))
}

#[test]
fn a_frame_returns_with_its_last_reference() {
    let pool = pool(1);
    let mut buf = pool.take().unwrap();
    buf.set_range(100, 4);
    buf.copy_from(b"abcd");
    let slice = buf.slice(1, 2);
    drop(buf);
    assert!(pool.take().is_none());
    assert_eq!((&*slice, slice.iova()), (&b"bc"[..], (1 << 32) + 101));
    drop(slice);
    assert_eq!(pool.available(), 1);
}

#[test]
#[should_panic(expected = "is_unique")]
fn a_shared_frame_cannot_be_written() {
    let mut buf = pool(1).take().unwrap();
    let _other = buf.clone();
    buf.bytes_mut();
}

#[test]
fn memory_lasts_as_long_as_any_frame_and_no_longer() {
    let pool = pool(2);
    let region = Arc::downgrade(pool.region());
    let mut buf = pool.take().unwrap();
    drop(pool);
    buf.bytes_mut().fill(7);
    assert_eq!(region.strong_count(), 1);
    drop(buf);
    assert_eq!(region.strong_count(), 0);
}

#[test]
fn a_lent_frame_goes_back_to_the_core_that_lent_it() {
    let region = Region::anonymous(2, 0).unwrap();
    let (lender, other) = (Pool::new(region.share(1)), region.share(1));
    let mut buf = lender.take().unwrap();
    buf.set_range(8, 0);
    buf.append(b"segment");
    let loan = lender.lend(buf);
    let back = std::thread::spawn(move || {
        let borrower = Pool::new(other);
        assert_eq!(&*borrower.accept(loan), b"segment");
        assert_eq!(borrower.available(), 1);
        borrower.next_to_return().unwrap()
    });
    let back = back.join().unwrap();
    assert_eq!((back.home(), lender.available()), (0, 0));
    drop(lender.accept(back));
    assert_eq!(lender.available(), 1);
}

#[test]
fn a_remembered_checksum_never_outlives_its_bytes() {
    let mut buf = pool(1).take().unwrap();
    buf.set_range(0, 6);
    let changes: [fn(&mut Buf); 4] =
        [|b| b.advance(1), |b| b.truncate(3), |b| b.bytes_mut()[0] ^= 1, |b| assert_eq!(b.append(b"x"), 1)];
    for change in changes {
        buf.set_range(0, 6);
        buf.copy_from(b"abcdef");
        change(&mut buf);
        assert_eq!(buf.sum(), crate::checksum::of(&buf));
    }
}

#[test]
#[should_panic(expected = "sized for its shares")]
fn no_size_of_share_wraps_round_to_frames_that_are_taken() {
    let region = Region::anonymous(2, 0).unwrap();
    region.share(1);
    region.share(usize::MAX);
}

#[test]
fn a_retired_frame_never_returns_and_does_not_keep_its_region() {
    let pool = pool(2);
    let (buf, region) = (pool.take().unwrap(), Arc::downgrade(pool.region()));
    buf.clone().retire();
    drop(buf);
    assert!(pool.available() == 1 && pool.next_to_return().is_none());
    drop(pool);
    assert!(region.upgrade().is_none());
}
