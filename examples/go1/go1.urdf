<?xml version="1.0"?>
<!-- A robot of the size and mass of a Unitree Go1, from its published figures. Links are simple
     solids, and only the trunk and the feet collide. -->
<robot name="go1-class">
  <link name="trunk">
    <inertial>
      <origin xyz="0 0 0"/><mass value="5.2"/>
      <inertia ixx="0.017" iyy="0.06" izz="0.068" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision><geometry><box size="0.3 0.09 0.11"/></geometry></collision>
  </link>

  <link name="FR_hip">
    <inertial>
      <origin xyz="0 0 0"/><mass value="0.65"/>
      <inertia ixx="0.0004" iyy="0.0007" izz="0.0004" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FR_hip_joint" type="revolute">
    <parent link="trunk"/><child link="FR_hip"/><origin xyz="0.188 -0.047 0"/><axis xyz="1 0 0"/>
    <limit lower="-0.86" upper="0.86" effort="23.7" velocity="25"/>
  </joint>
  <link name="FR_thigh">
    <inertial>
      <origin xyz="0 0.02 -0.03"/><mass value="1.0"/>
      <inertia ixx="0.0045" iyy="0.005" izz="0.001" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FR_thigh_joint" type="revolute">
    <parent link="FR_hip"/><child link="FR_thigh"/><origin xyz="0 -0.08 0"/><axis xyz="0 1 0"/>
    <limit lower="-0.68" upper="3.5" effort="23.7" velocity="25"/>
  </joint>
  <link name="FR_calf">
    <inertial>
      <origin xyz="0 0 -0.135"/><mass value="0.2"/>
      <inertia ixx="0.0013" iyy="0.0013" izz="3e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision><origin xyz="0 0 -0.213"/><geometry><sphere radius="0.022"/></geometry></collision>
  </link>
  <joint name="FR_calf_joint" type="revolute">
    <parent link="FR_thigh"/><child link="FR_calf"/><origin xyz="0 0 -0.213"/><axis xyz="0 1 0"/>
    <limit lower="-2.8" upper="-0.89" effort="35.5" velocity="25"/>
  </joint>

  <link name="FL_hip">
    <inertial>
      <origin xyz="0 0 0"/><mass value="0.65"/>
      <inertia ixx="0.0004" iyy="0.0007" izz="0.0004" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FL_hip_joint" type="revolute">
    <parent link="trunk"/><child link="FL_hip"/><origin xyz="0.188 0.047 0"/><axis xyz="1 0 0"/>
    <limit lower="-0.86" upper="0.86" effort="23.7" velocity="25"/>
  </joint>
  <link name="FL_thigh">
    <inertial>
      <origin xyz="0 -0.02 -0.03"/><mass value="1.0"/>
      <inertia ixx="0.0045" iyy="0.005" izz="0.001" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FL_thigh_joint" type="revolute">
    <parent link="FL_hip"/><child link="FL_thigh"/><origin xyz="0 0.08 0"/><axis xyz="0 1 0"/>
    <limit lower="-0.68" upper="3.5" effort="23.7" velocity="25"/>
  </joint>
  <link name="FL_calf">
    <inertial>
      <origin xyz="0 0 -0.135"/><mass value="0.2"/>
      <inertia ixx="0.0013" iyy="0.0013" izz="3e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision><origin xyz="0 0 -0.213"/><geometry><sphere radius="0.022"/></geometry></collision>
  </link>
  <joint name="FL_calf_joint" type="revolute">
    <parent link="FL_thigh"/><child link="FL_calf"/><origin xyz="0 0 -0.213"/><axis xyz="0 1 0"/>
    <limit lower="-2.8" upper="-0.89" effort="35.5" velocity="25"/>
  </joint>

  <link name="RR_hip">
    <inertial>
      <origin xyz="0 0 0"/><mass value="0.65"/>
      <inertia ixx="0.0004" iyy="0.0007" izz="0.0004" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RR_hip_joint" type="revolute">
    <parent link="trunk"/><child link="RR_hip"/><origin xyz="-0.188 -0.047 0"/><axis xyz="1 0 0"/>
    <limit lower="-0.86" upper="0.86" effort="23.7" velocity="25"/>
  </joint>
  <link name="RR_thigh">
    <inertial>
      <origin xyz="0 0.02 -0.03"/><mass value="1.0"/>
      <inertia ixx="0.0045" iyy="0.005" izz="0.001" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RR_thigh_joint" type="revolute">
    <parent link="RR_hip"/><child link="RR_thigh"/><origin xyz="0 -0.08 0"/><axis xyz="0 1 0"/>
    <limit lower="-0.68" upper="3.5" effort="23.7" velocity="25"/>
  </joint>
  <link name="RR_calf">
    <inertial>
      <origin xyz="0 0 -0.135"/><mass value="0.2"/>
      <inertia ixx="0.0013" iyy="0.0013" izz="3e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision><origin xyz="0 0 -0.213"/><geometry><sphere radius="0.022"/></geometry></collision>
  </link>
  <joint name="RR_calf_joint" type="revolute">
    <parent link="RR_thigh"/><child link="RR_calf"/><origin xyz="0 0 -0.213"/><axis xyz="0 1 0"/>
    <limit lower="-2.8" upper="-0.89" effort="35.5" velocity="25"/>
  </joint>

  <link name="RL_hip">
    <inertial>
      <origin xyz="0 0 0"/><mass value="0.65"/>
      <inertia ixx="0.0004" iyy="0.0007" izz="0.0004" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RL_hip_joint" type="revolute">
    <parent link="trunk"/><child link="RL_hip"/><origin xyz="-0.188 0.047 0"/><axis xyz="1 0 0"/>
    <limit lower="-0.86" upper="0.86" effort="23.7" velocity="25"/>
  </joint>
  <link name="RL_thigh">
    <inertial>
      <origin xyz="0 -0.02 -0.03"/><mass value="1.0"/>
      <inertia ixx="0.0045" iyy="0.005" izz="0.001" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RL_thigh_joint" type="revolute">
    <parent link="RL_hip"/><child link="RL_thigh"/><origin xyz="0 0.08 0"/><axis xyz="0 1 0"/>
    <limit lower="-0.68" upper="3.5" effort="23.7" velocity="25"/>
  </joint>
  <link name="RL_calf">
    <inertial>
      <origin xyz="0 0 -0.135"/><mass value="0.2"/>
      <inertia ixx="0.0013" iyy="0.0013" izz="3e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision><origin xyz="0 0 -0.213"/><geometry><sphere radius="0.022"/></geometry></collision>
  </link>
  <joint name="RL_calf_joint" type="revolute">
    <parent link="RL_thigh"/><child link="RL_calf"/><origin xyz="0 0 -0.213"/><axis xyz="0 1 0"/>
    <limit lower="-2.8" upper="-0.89" effort="35.5" velocity="25"/>
  </joint>
</robot>
