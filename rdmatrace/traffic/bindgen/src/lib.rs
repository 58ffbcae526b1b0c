//! Stands in for the bindgen 0.59 that rdma-sys asks for, through `[patch.crates-io]`.

pub use current::*;
