//! What a histogram gained, as a short word.
//!
//! Buckets are most of a busy QP's numbers. Its new values are expected to spread as its earlier ones did, so
//! only the departures from that are kept: small numbers, in the base64 VLQ code that source maps use.

use crate::model::Histogram;

const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
/// The bit of a digit that says that another follows.
const MORE: u8 = 32;
const NO_DIGIT: u8 = u8::MAX;
const VALUES: [u8; 256] = {
    let mut values = [NO_DIGIT; 256];
    let mut value = 0;
    while value < DIGITS.len() {
        values[DIGITS[value] as usize] = value as u8;
        value += 1;
    }
    values
};

fn put(word: &mut String, number: i64) {
    let mut rest = number.unsigned_abs() << 1 | u64::from(number < 0);
    while rest >= u64::from(MORE) {
        word.push(DIGITS[usize::from(rest as u8 | MORE) % DIGITS.len()].into());
        rest >>= 5;
    }
    word.push(DIGITS[rest as usize].into());
}

fn take(word: &mut &[u8]) -> Option<i64> {
    let (mut number, mut shift) = (0_u64, 0);
    loop {
        let value = VALUES[usize::from(*word.split_off_first()?)];
        if value == NO_DIGIT {
            return None;
        }
        number |= u64::from(value % MORE).checked_shl(shift)?;
        if value < MORE {
            let size = (number >> 1) as i64;
            return Some(if number & 1 == 1 { -size } else { size });
        }
        shift += 5;
    }
}

/// Spreads about `count` more values over the buckets, in proportion to what they hold. Tells how many are left.
fn spread(histogram: &mut Histogram, count: u64) -> i64 {
    let (share, mut left) = (count as f64 / histogram.total() as f64, count);
    for (_, held) in &mut histogram.0 {
        let more = (*held as f64 * share + 0.5) as u64;
        (*held, left) = (held.saturating_add(more), left.wrapping_sub(more));
    }
    left as i64
}

/// Appends the word that turns `before` into `now`, which holds `count` more values.
pub fn pack(word: &mut String, before: &Histogram, now: &Histogram, count: u64) {
    let mut expected = before.clone();
    spread(&mut expected, count);
    let departure = |index: u8| now.count(index).wrapping_sub(expected.count(index)) as i64;
    let mut departing = now.0.iter().map(|(index, _)| *index).filter(|index| departure(*index) != 0);
    if let Some(first) = departing.next() {
        put(word, first.into());
        // The last departure is whatever makes the count right.
        (first..departing.next_back().unwrap_or(first)).for_each(|index| put(word, departure(index)));
    }
}

/// Adds `count` values as `word` says, or gives none if it is malformed.
pub fn unpack(histogram: &mut Histogram, mut word: &[u8], count: u64) -> Option<()> {
    let mut left = spread(histogram, count);
    if word.is_empty() {
        return (left == 0).then_some(());
    }
    let mut indexes = u8::try_from(take(&mut word)?).ok()?..=u8::MAX;
    let (buckets, mut at) = (&mut histogram.0, 0);
    while left != 0 || !word.is_empty() {
        let (index, departure) = (indexes.next()?, if word.is_empty() { left } else { take(&mut word)? });
        left = left.wrapping_sub(departure);
        while buckets.get(at).is_some_and(|(held, _)| *held < index) {
            at += 1;
        }
        match buckets.get_mut(at) {
            Some((held, values)) if *held == index => *values = values.checked_add_signed(departure)?,
            _ if departure == 0 => {}
            _ => buckets.insert(at, (index, departure.try_into().ok()?)),
        }
    }
    (buckets.len() <= usize::from(u8::MAX) + 1).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_spelled_as_in_source_maps() {
        let numbers = [0, 1, -1, 15, 16, 123, 456, 789, -1227];
        let mut word = String::new();
        numbers.iter().for_each(|number| put(&mut word, *number));
        assert_eq!(word, "ACDegB2HwcqxB3sC");
        let mut rest = word.as_bytes();
        assert_eq!(numbers.map(|_| take(&mut rest).unwrap()), numbers);
    }
}
