//! The queues of ConnectX cards. The hardware fixes their formats; libmlx5 and UCX each keep their own indexes.

mod cq;
pub mod library;
#[cfg(test)]
pub mod model;
mod qp;
pub mod ucx;
mod wqe;
