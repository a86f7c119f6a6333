//! Distinct strings numbered from 0, in one buffer, so that a new device costs no allocation.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

#[derive(Clone, Debug, Default)]
pub struct Interner {
    text: String,
    bounds: Vec<(u32, u32)>,
    table: HashTable<u32>,
    hasher: RandomState,
}

impl Interner {
    #[inline]
    pub fn intern(&mut self, string: &str) -> u32 {
        let hash = self.hasher.hash_one(string.as_bytes());
        let Self { text, bounds, table, hasher } = self;
        if let Some(&number) = table.find(hash, |&number| bytes_of(text, bounds, number) == string.as_bytes()) {
            return number;
        }
        let number = bounds.len() as u32;
        bounds.push((text.len() as u32, (text.len() + string.len()) as u32));
        text.push_str(string);
        table.insert_unique(hash, number, |&number| hasher.hash_one(bytes_of(text, bounds, number)));
        number
    }

    #[inline]
    pub fn get(&self, number: u32) -> &str {
        let (start, end) = self.bounds[number as usize];
        &self.text[start as usize..end as usize]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.len() as u32).map(|number| self.get(number))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bounds.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bounds.is_empty()
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.text.len() + self.bounds.len() * 16
    }
}

#[inline]
fn bytes_of<'a>(text: &'a str, bounds: &[(u32, u32)], number: u32) -> &'a [u8] {
    let (start, end) = bounds[number as usize];
    &text.as_bytes()[start as usize..end as usize]
}
