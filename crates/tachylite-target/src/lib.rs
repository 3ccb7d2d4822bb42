//! The interface between Tachylite and the devices it runs on.
