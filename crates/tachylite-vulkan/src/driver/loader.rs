//! Opens the Vulkan loader. macOS has none of its own, so there it is looked for, and then MoltenVK,
//! which can stand in for it.

use std::env;
use std::path::{Path, PathBuf};

use ash::Entry;
use tachylite_ir::{Result, error};

/// The loader comes first, since only it can add layers.
const MACOS_NAMES: [&str; 4] = [
    "libvulkan.1.dylib",
    "libvulkan.dylib",
    "libMoltenVK.dylib",
    "MoltenVK.framework/MoltenVK",
];

/// The program's own folders, then Homebrew's, the SDK's and MacPorts'. dyld tries `DYLD_LIBRARY_PATH`
/// before each. Given a bare name, it would also try the current folder.
const MACOS_FOLDERS: [&str; 5] = [
    "@executable_path",
    "@rpath",
    "/opt/homebrew/lib",
    "/usr/local/lib",
    "/opt/local/lib",
];

/// The library is never closed again.
pub(super) fn open() -> Result<Entry> {
    if cfg!(target_os = "macos") {
        let sdk = env::var_os("VULKAN_SDK").map(|sdk| Path::new(&sdk).join("lib"));
        let folders = sdk.into_iter().chain(MACOS_FOLDERS.map(PathBuf::from));
        return open_in(&Vec::from_iter(folders));
    }
    // SAFETY: this opens the system's Vulkan loader.
    unsafe { Entry::load() }
        .map_err(|error| error!(Device, "the Vulkan loader could not be opened: {error}"))
}

fn open_in(folders: &[PathBuf]) -> Result<Entry> {
    let paths = |name| folders.iter().map(move |folder| folder.join(name));
    // SAFETY: a library of such a name implements Vulkan.
    let open = |path| unsafe { Entry::load_from(path) }.ok();
    let found = MACOS_NAMES.into_iter().flat_map(paths).find_map(open);
    found.ok_or_else(|| {
        error!(
            Device,
            "neither the Vulkan loader nor MoltenVK could be opened in {folders:?}; \
             `brew install molten-vk` installs MoltenVK"
        )
    })
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_search_goes_on_past_a_file_that_is_no_library() {
        let root = tempfile::tempdir().unwrap();
        let folders = [root.path().join("absent"), root.path().to_owned()];
        fs::write(root.path().join("libvulkan.1.dylib"), "").unwrap();
        let error = open_in(&folders).err().unwrap().to_string();
        assert!(error.contains("MoltenVK") && error.contains("absent"));

        // This system's loader plays MoltenVK.
        if crate::testing::has_device() {
            let mappings = fs::read_to_string("/proc/self/maps").unwrap();
            let line = mappings.lines().find(|line| line.contains("/libvulkan.so"));
            let loader = line
                .and_then(|line| Some(&line[line.find('/')?..]))
                .unwrap();
            std::os::unix::fs::symlink(loader, root.path().join("libMoltenVK.dylib")).unwrap();
            open_in(&folders).unwrap();
        }
    }
}
