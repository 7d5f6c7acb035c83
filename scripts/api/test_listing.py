"""The listing of a small crate loses a line for each breaking change, and none for any other."""

import json
import os
import subprocess
import unittest

from check import RUSTDOC_FLAGS, complaints
from listing import Listing

CRATE = """
mod inner {
    #[derive(Clone)]
    pub struct Cache { length: usize }
    impl Cache {
        pub const fn new() -> Self { loop {} }
        pub fn len(&self, id: u32) -> usize { 0 }
        #[doc(hidden)] pub fn secret(&self) {}
    }
    #[doc(hidden)] impl Cache { pub fn internal(&self) {} }
    impl Iterator for Cache { type Item = u32; fn next(&mut self) -> Option<Self::Item> { None } }
}
pub use inner::Cache;
pub use std::ops::Range;
pub struct Point { pub x: f32 }
#[non_exhaustive] pub struct Options { pub seed: u64 }
pub enum Side { Left, Right }
#[non_exhaustive] pub enum Kind { Io, Input }
pub trait Model { fn head(&self); fn forward(&self) {} }
pub fn load<P: Clone>(path: P, then: impl Fn(&Cache)) {}
#[doc(hidden)] pub mod tools { pub fn tool() {} }
"""

# The text to replace, its replacement, and a part of the line that must go.
BREAKING = [
    ("pub fn len", "fn len", "Cache::len"),
    ("pub fn len", "#[doc(hidden)] pub fn len", "Cache::len"),
    ("pub fn len", "pub unsafe fn len", "Cache::len"),
    ("id: u32", "id: u64", "Cache::len"),
    ("len(&self", "len(&mut self", "Cache::len"),
    ("pub const fn", "pub fn", "const fn"),
    ("length: usize", "length: std::rc::Rc<usize>", "Send for"),
    ("length: usize", "length: std::cell::Cell<usize>", "Sync for"),
    ("#[derive(Clone)]", "", "Clone for"),
    ("Item = u32", "Item = u64", "type Item"),
    ("pub use inner::Cache", "use inner::Cache", "Cache: struct"),
    ("pub use std::ops::Range;", "", "Range: use"),
    ("pub x: f32", "pub x: f64", "Point::x"),
    ("pub x: f32", "pub x: f32, pub y: f32", "only the fields"),
    ("pub x: f32", "pub x: f32, y: f32", "only the fields"),
    ("Left, Right", "Left, Right, Middle", "only the variants"),
    ("pub enum Side", "#[non_exhaustive] pub enum Side", "only the variants"),
    ("Io, Input", "Io, Other, Input", "Kind::Input"),
    ("fn head(&self);", "fn head(&self); #[doc(hidden)] fn embed(&self);", "requires only"),
    ("fn head(&self);", "fn head(&self); fn map<T>(&self) {}", "dyn compatible"),
    ("trait Model", "trait Model: Send", "Model: trait"),
    ("P: Clone", "P: Clone + Send", "load"),
    ("impl Fn(&Cache)", "impl Fn(Cache)", "load"),
]

COMPATIBLE = [
    ("inner", "elsewhere"),
    ("id: u32", "sequence: u32"),
    ("-> Self {", "-> Cache {"),
    ("length: usize", "length: u64, more: Vec<u8>"),
    ("secret(&self)", "other(self)"),
    ("internal(&self)", "other(self)"),
    ("pub fn tool() {}", ""),
    ("pub seed: u64", "pub seed: u64, pub top_k: u32"),
    ("Io, Input", "Io, Input, Other"),
    ("fn head(&self);", "fn head(&self); fn embed(&self) {}"),
    ("<P: Clone>(path: P, then: impl Fn(&Cache))", "<P>(path: P, then: impl Fn(&Cache)) where P: Clone"),
]


def listing(source: str) -> list[str]:
    output = subprocess.check_output(
        ["rustdoc", "-", "--edition=2024", "--crate-name=small", "--out-dir=-", *RUSTDOC_FLAGS],
        input=source.encode(),
        env=os.environ | {"RUSTC_BOOTSTRAP": "1"},
    )
    return Listing(json.loads(output)).lines()


class Changes(unittest.TestCase):
    def setUp(self) -> None:
        self.promised = listing(CRATE)

    def lost(self, old: str, new: str) -> list[str]:
        self.assertIn(old, CRATE)
        found = complaints(self.promised, listing(CRATE.replace(old, new)))
        return [line for line in found if line.startswith("-")]

    def test_a_breaking_change_loses_its_line(self) -> None:
        for old, new, expected in BREAKING:
            with self.subTest(old=old, new=new):
                self.assertIn(expected, "\n".join(self.lost(old, new)))

    def test_a_compatible_change_loses_none(self) -> None:
        for old, new in COMPATIBLE:
            with self.subTest(old=old, new=new):
                self.assertEqual(self.lost(old, new), [])


if __name__ == "__main__":
    unittest.main()
