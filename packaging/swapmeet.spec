# Packs the files that tools/package has put in %%{staged}, which are those of the Debian package.
%global __os_install_post %{nil}
%global _build_id_links none

Name: swapmeet
Version: %{release_version}
Release: 1
Summary: Swap to other machines' RAM
License: MIT OR Apache-2.0
# Every system has glibc and util-linux. With no hard dependency, the package also installs into an
# empty root, as when an image is built.
AutoReqProv: no
Conflicts: glibc < %{least_libc}
Recommends: librdmacm, libibverbs, rdma-core, systemd-udev, util-linux

%description
swapmeet lends idle RAM across a cluster as an ordinary block device, by RDMA
or TCP, with two copies of every page. It needs a stock kernel and no
coordinator.

%install
cp -a %{staged}/. %{buildroot}

# These scripts do what the Debian package's do. They are in Lua, because rpm can run that where
# there is no shell.
%post -p <lua>
if posix.access("/run/systemd/system") then
    os.execute("systemctl daemon-reload; udevadm control --reload")
end

%preun -p <lua>
local is_in_use = "systemctl list-units --state=active,activating,deactivating --plain --no-legend 'swapmeet-*.service' | grep ."
if tonumber(arg[2]) == 0 and posix.access("/run/systemd/system") and os.execute(is_in_use) then
    error("swapmeet is in use. Unmount its volumes, and stop the units above with systemctl disable --now")
end

%files
%defattr(-,root,root)
%config(noreplace) /etc/needrestart/conf.d/swapmeet.conf
%dir /etc/swapmeet
/usr/bin/*
/usr/lib/systemd/system/*
/usr/lib/udev/rules.d/*
/usr/libexec/swapmeet
/usr/share/bash-completion/completions/*
/usr/share/doc/swapmeet
/usr/share/fish/vendor_completions.d/*
/usr/share/man/man1/*
/usr/share/zsh/vendor-completions/*
