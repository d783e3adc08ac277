mod accuracy;
mod plain;
mod products;
mod random;
mod sketch;
mod sums;
