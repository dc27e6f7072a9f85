#!/bin/sh
# Runs what arrives on the second serial port, and answers there.
exec 3<>/dev/ttyS1
stty raw -echo <&3
echo "@@ 0" >&3
cat <&3 | sh >&3 2>&1
