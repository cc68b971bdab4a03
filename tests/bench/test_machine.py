from grpedge.bench import machine

JETSON = {
    "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_cur_freq": "1510400\n",
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_governor": "schedutil\n",
    "sys/class/devfreq/17000000.gpu/cur_freq": "624750000\n",
    "sys/class/devfreq/15340000.vic/cur_freq": "115200000\n",
    "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1/in1_label": "VDD_IN\n",
    "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1/in1_input": "5000\n",
    "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1/curr1_input": "1500\n",
    "bin/nvpmodel": "#!/bin/sh\necho 'NV Power Mode: 15W'; echo 0\n",
    "bin/nvidia-smi": "#!/bin/sh\necho '540.4.0, [N/A], [N/A], [N/A], [N/A], [N/A], [N/A], [N/A]'\n",
}


def test_a_jetsons_mode_clocks_and_power_are_read(tmp_path, monkeypatch):
    for name, text in JETSON.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert machine.describe(tmp_path)["board"] == "NVIDIA Jetson Orin Nano Developer Kit"
    assert machine.readings(0, tmp_path) == {
        **{"cpu_mhz": 1510, "cpu_governor": "schedutil", "gpu_driver": "540.4.0"},
        **{"power_mode": "15W", "gpu_mhz": 625, "VDD_IN_watts": 7.5},
    }


def test_what_a_machine_does_not_report_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert machine.readings(0, tmp_path) == {}
