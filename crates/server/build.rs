fn main() {
    println!("cargo::rerun-if-changed=../../console/dist");
}
