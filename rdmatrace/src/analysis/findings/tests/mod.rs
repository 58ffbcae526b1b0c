//! Each finding where it fires and, close by, where it stays quiet.
